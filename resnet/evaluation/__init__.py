"""Scoring a network on a data set, across ranks."""
