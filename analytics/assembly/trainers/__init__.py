"""What is particular to each trainer: its timer, and its names for the common settings."""
