"""The checkpoint file and the folder that holds a run's checkpoints."""
