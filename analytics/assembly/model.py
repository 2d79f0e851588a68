"""What the assembly hands to the analysis. Times are epoch microseconds."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple

import polars as pl

from flopledger.analytics.health.fault import Fault
from flopledger.analytics.sdk.launches import SdkPart
from flopledger.core.frames import INT, REAL, Table
from flopledger.core.options import Options
from flopledger.core.places import NO_PLACES, Places
from flopledger.core.results import Cause, Entry, Party

# A row is a logged step and the `count - 1` unlogged ones before it. It spans from the end of the
# row before, so any checkpoint or evaluation between them lies inside it.
STEP_ROWS = Table(
    "step_rows",
    {
        "step": INT,
        "count": INT,
        "start_us": INT,
        "end_us": INT,
        "reported_s": REAL,
        "samples": INT,
        "tokens": REAL,
        "loss": REAL,
    },
)
_NO_STEPS = STEP_ROWS.empty()

# ABORTED is an MLPerf run that stopped in good order without reaching its target.
ORDERLY_STATES = (
    "COMPLETED",
    "COMPLETE",
    "SUCCEEDED",
    "SUCCESS",
    "FINISHED",
    "DONE",
    "OK",
    "ABORTED",
)
OPEN_STATES = (None, "RUNNING", "PENDING", "SUSPENDED", "COMPLETING", "CONFIGURING")


class Phase(NamedTuple):
    entry: Entry
    start_us: int
    end_us: int


class Sign(NamedTuple):
    """Something that points to why an attempt ended. `ledger/causes.py` weighs them."""

    cause: Cause
    time_us: int | None = None
    detail: str | None = None
    charged_to: Party | None = None
    """In place of the party that usually answers for the cause."""


class Authority(IntEnum):
    """Who vouches for an attempt's start and end."""

    EVIDENCE = 0
    EVENTS = 1
    SCHEDULER = 2


class SchedulerRecord(NamedTuple):
    cluster: str
    job: str
    is_from_events: bool
    """It came as events, which would also tell of its end, and not as a saved row."""


@dataclass
class Attempt:
    start_us: int | None
    end_us: int | None
    authority: Authority = Authority.EVIDENCE
    is_dated: bool = True
    """False when times are only durations, counted from an arbitrary zero."""
    submit_us: int | None = None
    state: str | None = None
    has_ended: bool = False
    """An end is recorded, perhaps with no state."""
    signs: list[Sign] = field(default_factory=list)
    failed_node: str | None = None
    """The host that the scheduler blames for its end."""
    record: SchedulerRecord | None = None
    """Where a scheduler vouches for it."""
    allocated_gpus: int | None = None
    hosts: list[str] = field(default_factory=list)
    gpu_indices: dict[str, set[int]] = field(default_factory=dict)
    """By short host name, the GPUs held there, where the scheduler says which."""
    steps: pl.DataFrame = field(default_factory=lambda: _NO_STEPS)
    phases: list[Phase] = field(default_factory=list)
    saved_steps: list[int] = field(default_factory=list)
    is_watched: bool = False
    """Its source records steps, so time before and after them is known to be without any."""
    is_stalled: bool = False
    """It is running, its collector is current, and its steps have stopped."""
    time_to_train_s: float | None = None
    sdk: SdkPart | None = None
    settings: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def duration_us(self) -> int | None:
        if self.start_us is None or self.end_us is None:
            return None
        return self.end_us - self.start_us

    @property
    def has_failed(self) -> bool:
        return self.state not in (*ORDERLY_STATES, *OPEN_STATES)

    @property
    def first_step(self) -> int | None:
        if self.steps.is_empty():
            return None
        return int(self.steps["step"][0] - self.steps["count"][0] + 1)

    @property
    def last_step(self) -> int | None:
        return None if self.steps.is_empty() else int(self.steps["step"][-1])

    @property
    def progress_us(self) -> int | None:
        """The end of its last step or phase, where its source would have shown a later one."""
        if not self.is_watched or self.steps.is_empty() or self.steps["end_us"][-1] is None:
            return None
        return int(max([self.steps["end_us"][-1], *(phase.end_us for phase in self.phases)]))

    def copy(self) -> "Attempt":
        """One that grouping may change, while this one stays cached."""
        return replace(
            self, settings=dict(self.settings), notes=list(self.notes), signs=list(self.signs)
        )

    def overlap_us(self, start_us: int | None, end_us: int | None) -> int:
        """Negative when they are apart, or when either has no date."""
        if start_us is None or end_us is None or not self.is_dated:
            return -1
        if self.start_us is None or self.end_us is None:
            return -1
        return min(self.end_us, end_us) - max(self.start_us, start_us)


@dataclass
class Job:
    job_id: str
    attempts: list[Attempt] = field(default_factory=list)
    streams: set[int] = field(default_factory=set)
    aliases: set[str] = field(default_factory=set)
    """Ids under which a scheduler or an event table knows it."""
    is_scheduled: bool = False
    settings: dict[str, str] = field(default_factory=dict)
    """Those that no one attempt states. An attempt's own come first."""
    gpus: set[str] = field(default_factory=set)
    """GPUs whose series belong to it."""
    places: Places = NO_PLACES
    """The map of who is where, which all jobs share."""
    traced_hosts: set[str] = field(default_factory=set)
    """Where its telemetry comes from, as that names them."""
    faults: Sequence[Fault] = ()
    """Those of its nodes while it held them. They are attached after grouping."""
    notes: list[str] = field(default_factory=list)

    def copy(self) -> "Job":
        twin = replace(self, attempts=[], streams=set(), aliases=set(), gpus=set(), notes=[])
        twin.traced_hosts = set()
        twin.absorb(self)
        twin.attempts = [attempt.copy() for attempt in self.attempts]
        return twin

    def absorb(self, other: "Job") -> None:
        self.attempts += other.attempts
        self.streams |= other.streams
        self.aliases |= other.aliases
        self.is_scheduled |= other.is_scheduled
        self.settings = other.settings | self.settings
        self.gpus |= other.gpus
        self.traced_hosts |= other.traced_hosts
        self.notes += other.notes


@dataclass(frozen=True)
class Stream:
    stream: int
    path: str
    folder: str
    format: str
    zone_assumed: bool
    options: Options
    order: tuple[int, str]
    """When it was imported, and its path: a later flag replaces an earlier one."""
    is_live: bool = False
    host: str = ""
    sampling_us: tuple[int, int] | None = None
    """The length of the windows in which collectives were kept, and their period."""
