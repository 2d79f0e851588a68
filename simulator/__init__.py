"""Training runs with planted faults, in native formats. Shares no code with the analysis."""
