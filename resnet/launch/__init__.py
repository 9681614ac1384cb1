"""Turn a recipe's job section into a scheduler's command, and run the Python side of the job scripts."""
