"""The loss, the optimiser and the schedules."""
