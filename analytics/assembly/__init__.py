"""Facts to attempts, and attempts to jobs."""
