"""From a recipe's job section to a scheduler's command, and what job scripts need from Python."""
