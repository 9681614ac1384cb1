"""Read and write checkpoints, and look after the folder that holds those of a run."""
