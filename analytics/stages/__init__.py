"""The stages of one job's analysis. Each reads a `Case` and adds to it."""
