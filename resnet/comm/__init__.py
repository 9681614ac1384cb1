"""The one door to MPI and Horovod, and the set-up of processes, threads and devices."""
