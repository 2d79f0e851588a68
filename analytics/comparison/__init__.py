"""Runs, or sets of runs, side by side."""
