"""What `serve` and its analysis process say to each other, besides the records of the log."""

from typing import NamedTuple

CONNECTIONS = 5
"""To the store: for the passes, the two lanes of summaries, the reviews and the upkeep."""
LANES = ("samples", "collectives")
STOP = "stop"
"""To the process. Its other orders are the tickets of those who wait for it to catch up."""
FAILED = "failed"
"""From the process, for each pass or job whose analysis has."""
STORED = "stored"
"""From the process: there are new results, which the alerts should look at."""


class Orders(NamedTuple):
    """The first message."""

    worker: tuple[int, int]
    interval_s: float
    store_descriptors: list[int]
    log_level: int


class CaughtUp(NamedTuple):
    ticket: int
    is_whole: bool


class Passed(NamedTuple):
    took_s: float
    jobs_redone: int
    jobs_behind: int
    summaries_s: dict[str, float]
    """By lane, since the last pass."""
