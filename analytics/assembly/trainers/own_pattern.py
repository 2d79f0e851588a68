"""A log that was read by a pattern in the settings, whose groups already have the common names."""

from collections.abc import Sequence

from flopledger.analytics.assembly import step_lines
from flopledger.analytics.assembly.log_facts import Fact
from flopledger.analytics.assembly.model import Attempt
from flopledger.analytics.assembly.trainers.settings import take


def attempts(facts: Sequence[Fact]) -> list[Attempt]:
    found = step_lines.attempts(facts, step_lines.Dialect("log_pattern"))
    for attempt in found:
        take(attempt, "log_pattern")  # drops what other parsers saw in a live stream
    return found
