"""The ratios that a ledger gives. `docs/figures.md` defines each."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from flopledger.analytics.assembly.model import Attempt
from flopledger.analytics.ledger.timeline import Period
from flopledger.analytics.spans import merged
from flopledger.core.results import Entry

RUNNING_ENTRIES = (Entry.PRODUCTIVE, Entry.STRAGGLER, Entry.DATA_WAIT)


class Booked(NamedTuple):
    attempt: Attempt
    gpu_us: Counter[Entry]
    gpus: int
    periods: list[Period]


def ledger_ratios(total: Counter[Entry], has_evidence: bool) -> dict[str, float | None]:
    known_us = total.total() - total[Entry.UNKNOWN]
    figures: dict[str, float | None] = {
        "coverage": known_us / total.total() if total.total() else None
    }
    if known_us and has_evidence:
        figures["goodput"] = total[Entry.PRODUCTIVE] / known_us
        figures["runtime_goodput"] = sum(total[entry] for entry in RUNNING_ENTRIES) / known_us
    return figures


def goodput_figures(booked: Sequence[Booked], has_evidence: bool) -> dict[str, float | None]:
    figures = ledger_ratios(sum((one.gpu_us for one in booked), Counter()), has_evidence)
    attempts = [one.attempt for one in booked]
    if not attempts or attempts[0].submit_us is None or not all(a.is_dated for a in attempts):
        return figures
    held = merged((a.start_us or 0, a.end_us or 0) for a in attempts)
    if held and (wall_us := held[-1][1] - min(attempts[0].submit_us, held[0][0])):
        figures["scheduling_goodput"] = sum(end - start for start, end in held) / wall_us
        if "goodput" in figures:
            running_us = sum(
                one.gpu_us[e] / one.gpus for one in booked if one.gpus for e in RUNNING_ENTRIES
            )
            figures["ettr"] = running_us / wall_us
    return figures
