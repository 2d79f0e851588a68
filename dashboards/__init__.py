"""Ways to show results. Nothing here computes a figure."""
