"""When a job made progress, and whether a silence is a stall, a pause or lost telemetry."""
