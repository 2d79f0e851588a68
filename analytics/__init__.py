"""Pure functions from fact frames to result frames, with no I/O and no clock."""
