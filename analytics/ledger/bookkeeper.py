"""Give each allocated GPU-microsecond of an attempt exactly one entry, a date and a payer."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from flopledger.analytics.assembly.model import OPEN_STATES, ORDERLY_STATES, Attempt, Phase
from flopledger.analytics.ledger.activity import most_at_once, within
from flopledger.analytics.ledger.background import blocking_phases
from flopledger.analytics.ledger.steps import first_lasting_nan
from flopledger.analytics.ledger.timeline import (
    PRODUCTIVE,
    UNKNOWN,
    Account,
    Period,
    Timeline,
    Transfer,
)
from flopledger.analytics.spans import after_free_time
from flopledger.core.frames import US_PER_S
from flopledger.core.results import Entry, Party

# Where phases overlap, the earlier of these has the time.
_PHASE_ORDER = (Entry.RESTORE, Entry.CHECKPOINT, Entry.EVAL, Entry.DATA_WAIT)
_NOTABLE_SHARE = 0.02
_TEARDOWN_US = 120 * US_PER_S
# PyTorch waits 10 minutes for a collective, and older versions 30.
_LONGEST_TIMEOUT_US = 35 * 60 * US_PER_S
_HUNG = Account(Entry.STALL, Party.UNKNOWN)


class Delay(NamedTuple):
    """Every GPU of the job waited `delay_us` for a straggler, spread over this stretch."""

    start_us: int
    end_us: int
    delay_us: int
    entry: Entry = Entry.STRAGGLER
    charged_to: Party | None = None


@dataclass
class Activity:
    """What speaks for the time that steps do not."""

    collectives: pl.DataFrame | None = None
    counters: pl.DataFrame | None = None
    delays: Sequence[Delay] = ()
    launched_us: Sequence[int] = ()
    """The starts of traces that cover their processes' whole lives."""

    def traced_span(self, attempt: Attempt) -> tuple[int | None, int | None]:
        """Its first collective and its last, each where it is known to have had no others."""
        own = [at for at in self.launched_us if attempt.overlap_us(at, at) >= 0]
        if self.collectives is None or not own or not attempt.authority:
            return None, None
        first_us, end_us = min(own), attempt.end_us or 0
        last_us = within(self.collectives, first_us, end_us).select(pl.max("end_us")).item()
        if last_us is None:
            return None, None
        # A longer silence at either end is more likely a launch or a file that is missing.
        tail_us = _LONGEST_TIMEOUT_US
        if not attempt.has_failed:
            tail_us = min(max((last_us - first_us) // 4, _TEARDOWN_US), tail_us)
        return (
            first_us if first_us - (attempt.start_us or 0) <= _LONGEST_TIMEOUT_US else None,
            last_us if attempt.is_stalled or end_us - last_us <= tail_us else None,
        )


class Terms(NamedTuple):
    gpus: int
    working_gpus: int
    was_restarted: bool
    start_charged_to: Party
    """A restart is paid for by whoever made it necessary."""
    end_charged_to: Party | None


@dataclass
class AttemptLedger:
    gpu_us: Counter[Account] = field(default_factory=Counter)
    periods: list[Period] = field(default_factory=list)
    source: str | None = None
    notes: list[str] = field(default_factory=list)

    def by_entry(self) -> Counter[Entry]:
        totals: Counter[Entry] = Counter()
        for account, gpu_us in self.gpu_us.items():
            totals[account.entry] += gpu_us
        return totals


def attempt_ledger(
    attempt: Attempt, steps: pl.DataFrame | None, activity: Activity, terms: Terms
) -> AttemptLedger:
    """`steps` are the attempt's judged steps."""
    return _Bookkeeper(attempt, terms).book(steps, activity)


class _Bookkeeper:
    """Claims the attempt's time from the surest evidence to the least sure."""

    def __init__(self, attempt: Attempt, terms: Terms) -> None:
        assert attempt.start_us is not None
        assert attempt.end_us is not None
        self._attempt, self._terms = attempt, terms
        self._start_us, self._end_us = attempt.start_us, attempt.end_us
        self._timeline = Timeline(self._start_us, self._end_us, terms.gpus)
        self._ledger = AttemptLedger()

    def book(self, steps: pl.DataFrame | None, activity: Activity) -> AttemptLedger:
        attempt, ledger = self._attempt, self._ledger
        phases = blocking_phases(attempt)
        for entry in _PHASE_ORDER if phases else ():
            own = [phase for phase in phases if phase.entry == entry]
            self._claim(self._account(entry), [p.start_us for p in own], [p.end_us for p in own])
        if steps is not None and not steps.is_empty():
            ledger.source = "steps"
            self._claim_steps(steps, phases)
            if attempt.is_watched:
                self._claim_around_steps(steps)
        elif attempt.is_watched:
            ledger.source = "steps"
            self._claim(self._account(Entry.STARTUP), [self._start_us], [self._end_us])
        if attempt.is_dated:
            self._claim_activity(activity)
            self._add_delays(activity.delays, phases)
        ledger.gpu_us, ledger.periods = self._timeline.settle()
        return ledger

    def _account(self, entry: Entry) -> Account:
        if entry in (Entry.STARTUP, Entry.RESTORE):
            return Account(entry, self._terms.start_charged_to)
        if entry in (Entry.STALL, Entry.LOST_WORK):
            # With no failure, only its owner can have gone back to an earlier checkpoint.
            fallback = Party.USER if entry is Entry.LOST_WORK else Party.UNKNOWN
            return Account(entry, self._terms.end_charged_to or fallback)
        return PRODUCTIVE if entry is Entry.PRODUCTIVE else Account(entry, Party.USER)

    def _claim(self, account: Account, starts_us: ArrayLike, ends_us: ArrayLike) -> None:
        self._timeline.claim(account, starts_us, ends_us, self._terms.working_gpus)

    def _claim_steps(self, steps: pl.DataFrame, phases: list[Phase]) -> None:
        """A row's time outside the phases is, in turn: warm-up, kept steps, lost steps, a hang."""
        starts_us, ends_us, free_us, excess_us, kept, count, step = (
            steps[name].to_numpy()
            for name in ("start_us", "end_us", "free_us", "excess_us", "kept", "count", "step")
        )
        warm_up_us = excess_us * (steps["pace"] == "warm_up").to_numpy()
        work_us = free_us - excess_us
        kept_us = (work_us * (kept / count)).astype(np.int64)
        offsets_us = np.stack([warm_up_us, warm_up_us + kept_us, warm_up_us + work_us])
        paused = [(phase.start_us, phase.end_us) for phase in phases]
        warm_us, saved_us, done_us = after_free_time(starts_us, offsets_us, paused).clip(
            starts_us, ends_us
        )
        lost = self._account(Entry.LOST_WORK)
        if (nan_step := first_lasting_nan(steps)) is not None:
            # Going back to before a divergence is its cost too, unless something else failed.
            wasted = (step >= nan_step) | (lost.charged_to is Party.UNKNOWN)
            self._claim(Account(Entry.LOST_WORK, Party.USER), saved_us[wasted], done_us[wasted])
        self._claim(self._account(Entry.STARTUP), starts_us, warm_us)
        self._claim(PRODUCTIVE, warm_us, saved_us)
        self._claim(lost, saved_us, done_us)
        self._claim(_HUNG, done_us, ends_us)

    def _claim_around_steps(self, steps: pl.DataFrame) -> None:
        first_us, last_us = steps["start_us"][0], steps["end_us"][-1]
        self._claim(self._account(Entry.STARTUP), [self._start_us], [first_us])
        if not (entry := self._tail_entry()):
            return
        stride, usual_us = steps.select("count", "usual_us").row(-1)
        hidden_us = round(min((stride - 1) * (usual_us or 0), self._end_us - last_us))
        # Logging steps 0, 10, … 90 of a hundred leaves out the last nine.
        logs_ahead = steps["count"][0] == 1 and (steps["count"][1:] == stride).all()
        is_unlogged = logs_ahead and entry is Entry.TEARDOWN
        if is_unlogged:
            self._claim(UNKNOWN, [last_us], [last_us + hidden_us])
        self._claim(self._account(entry), [last_us], [self._end_us])
        if hidden_us > _NOTABLE_SHARE * (self._end_us - self._start_us):
            self._ledger.notes.append(
                f"One step in {stride:,} is logged, so up to {hidden_us / US_PER_S:,.0f} s of an "
                f"attempt's {'unknown time' if is_unlogged else entry.value} may be steps after "
                "the last one logged."
            )

    def _tail_entry(self) -> Entry | None:
        attempt = self._attempt
        if attempt.state in ORDERLY_STATES:
            return Entry.TEARDOWN
        if attempt.state not in OPEN_STATES or self._terms.was_restarted or attempt.is_stalled:
            return Entry.STALL
        return Entry.TEARDOWN if attempt.has_ended else None

    def _claim_activity(self, activity: Activity) -> None:
        """Beside steps or collectives, which say more, counters only add idle time."""
        ledger = self._ledger
        if not ledger.source and (traced := self._usable(activity.collectives)) is not None:
            ledger.source = "collectives"
            self._claim_rows(PRODUCTIVE, traced)
            self._claim_rows(_HUNG, traced)
            first_us, last_us = activity.traced_span(self._attempt)
            if first_us:
                self._claim(self._account(Entry.STARTUP), [self._start_us], [first_us])
            if last_us and (entry := self._tail_entry()):
                self._claim(self._account(entry), [last_us], [self._end_us])
        if (counted := self._usable(activity.counters)) is not None:
            self._claim_rows(self._account(Entry.IDLE), counted)
            if not ledger.source:
                ledger.source = "counters"
                self._claim_rows(PRODUCTIVE, counted)

    def _claim_rows(self, account: Account, activity: pl.DataFrame) -> None:
        rows = activity.filter(pl.col("entry") == account.entry.value)
        self._timeline.claim_singly(account, rows["start_us"], rows["end_us"])

    def _usable(self, activity: pl.DataFrame | None) -> pl.DataFrame | None:
        if (
            activity is None
            or (inside := within(activity, self._start_us, self._end_us)).is_empty()
        ):
            return None
        if (seen := most_at_once(inside)) <= self._terms.gpus:
            return inside
        if not self._ledger.source or not self._attempt.is_watched:
            self._ledger.notes.append(
                f"Telemetry shows {seen:,} GPUs where the job held {self._terms.gpus:,}, and not "
                "which were its own, so it is left out of the ledger."
            )
        return None

    def _add_delays(self, delays: Sequence[Delay], phases: list[Phase]) -> None:
        # The trainer's own record of its waits for data is the better one.
        recorded = {phase.entry for phase in phases}
        for delay in delays:
            if delay.entry not in recorded:
                usual = Party.USER if delay.entry is Entry.DATA_WAIT else Party.UNKNOWN
                account = Account(delay.entry, delay.charged_to or usual)
                self._timeline.transfers.append(Transfer(account, *delay[:3]))
