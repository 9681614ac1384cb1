"""Losses, metrics, schedules and optimisers."""
