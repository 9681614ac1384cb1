"""What every use of a trained model shares, and the commands `evaluate` and `explain`."""
