"""Using a trained model: evaluate, predict, features, export and report."""
