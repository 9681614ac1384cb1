"""Rank 0 shows and records a run's progress with these modules."""
