"""Only this package uses MPI and Horovod. It also sets up processes, threads and devices."""
