"""A job's GPU samples, summarised a stretch at a time. Summaries merge, so none is read twice."""
