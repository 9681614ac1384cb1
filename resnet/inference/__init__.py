"""What every use of a trained model shares: its weights, the engine that runs it, and scoring."""
