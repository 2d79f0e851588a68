"""A job's collectives, judged a segment at a time, so that only the latest is judged again."""
