"""The Python API, on the same code as the commands."""
