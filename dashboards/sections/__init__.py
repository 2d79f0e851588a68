"""What the pages show: each function reads views, and yields blocks."""
