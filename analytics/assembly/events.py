"""An event table's rows to jobs and their attempts."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import median_low
from typing import Any

import polars as pl

from flopledger.analytics.assembly import holdings
from flopledger.analytics.assembly.model import STEP_ROWS, Attempt, Authority, Job, Phase
from flopledger.analytics.assembly.scheduler import labels_of
from flopledger.core.frames import US_PER_S
from flopledger.core.hosts import expand_gpu_indices, expand_hosts
from flopledger.core.results import Entry

Event = dict[str, Any]

# At one instant, work finishes, then its attempt ends, and only then can the next begin.
_ORDER_AT_A_TIE = {"step": 0, "end": 2, "submit": 3, "start": 4}
_PHASES = (Entry.CHECKPOINT, Entry.RESTORE, Entry.EVAL, Entry.DATA_WAIT)
_UNNUMBERED = "The step events have no numbers; each was counted as one step."


def jobs(events: pl.DataFrame) -> list[Job]:
    ordered = events.filter(pl.col("job") != "", ~pl.col("event").str.starts_with("node_")).sort(
        "job",
        "time_us",
        pl.col("event").replace_strict(_ORDER_AT_A_TIE, default=1),
        *("event", "step", "hosts", "reason"),
    )
    # Often only a job's first row names its cluster.
    named = pl.col("cluster").replace("", None).forward_fill().backward_fill().over("job")
    ordered = ordered.with_columns(cluster=named.fill_null(""))
    groups = ordered.group_by("job", "cluster", maintain_order=True)
    return [_job(frame.to_dicts()) for _, frame in groups]


def _job(events: list[Event]) -> Job:
    name = events[0]["job"]
    aliases = {name, *(event["raw_id"] for event in events if event["raw_id"])}
    job = Job(name, streams={e["stream"] for e in events}, aliases=aliases, is_scheduled=True)
    for event in events:
        job.settings |= labels_of(event)
    scheduled = [event for event in events if holdings.is_schedulers(event)]
    _add_attempts(job, [event for event in events if not holdings.is_schedulers(event)])
    if scheduled:
        holdings.add_attempts(job, scheduled)
    return job


def _add_attempts(job: Job, events: list[Event]) -> None:
    has_steps = any(event["event"] == "step" for event in events)
    gpus = next((event["gpus"] for event in events if event["gpus"] is not None), None)
    kept_step = 0
    for group in _split(events):
        gpus = next((e["gpus"] for e in reversed(group) if e["gpus"] is not None), gpus)
        if not (active := [event for event in group if event["event"] != "submit"]):
            job.settings["state"] = "PENDING"
            continue
        attempt = _attempt(active, kept_step)
        attempt.submit_us = next((e["time_us"] for e in group if e["event"] == "submit"), None)
        attempt.allocated_gpus, attempt.is_watched = gpus, has_steps
        if attempt.authority is Authority.EVIDENCE and all(e["event"] == "end" for e in active):
            job.settings["state"] = attempt.state or ""  # it ended in the queue
            continue
        job.attempts.append(attempt)
        reached = attempt.saved_steps if attempt.has_failed else [attempt.last_step or 0]
        kept_step = max([kept_step, *reached])


def _split(events: list[Event]) -> Iterator[list[Event]]:
    """Cut at each start and end, and where the step counter falls back."""
    group: list[Event] = []
    last_step, is_running, previous = None, False, None
    for event in events:
        kind = event["event"]
        if kind == "step" and event["step"] is not None and event["step"] == last_step:
            continue  # a second rank's report of the same step
        if kind in ("start", "end") and previous == (kind, event["time_us"]):
            continue  # a second host's
        previous = (kind, event["time_us"])
        falls_back = kind == "step" and None not in (last_step, event["step"])
        if (kind == "start" and is_running) or (falls_back and event["step"] < last_step):
            queued = len(group)
            while group[queued - 1]["event"] in ("submit", "restore") and queued > 1:
                queued -= 1
            yield group[:queued]
            group, last_step = group[queued:], None
        group.append(event)
        is_running |= kind != "submit"
        last_step = event["step"] if kind == "step" else last_step
        if kind == "end":
            yield group
            group, last_step, is_running = [], None, False
    if group:
        yield group


def _began_us(event: Event) -> int:
    return int(event["time_us"] - round((event["duration_s"] or 0) * US_PER_S))


def _attempt(events: list[Event], kept_step: int) -> Attempt:
    start = next((event for event in events if event["event"] == "start"), None)
    end = events[-1] if events[-1]["event"] == "end" else None
    steps = [event for event in events if event["event"] == "step"]
    restored = [e["step"] for e in events if e["event"] == "restore" and e["step"] is not None]
    is_numbered = all(step["step"] is not None for step in steps)
    if not is_numbered:
        steps = [step | {"step": kept_step + n} for n, step in enumerate(steps, 1)]
    rows = _step_rows(steps, start["time_us"] if start else None, restored, is_numbered)
    first_us = min([*map(_began_us, events), *(row["start_us"] for row in rows[:1])])
    hosts = next((event["hosts"] for event in events if event["hosts"]), "")
    attempt = Attempt(
        start_us=start["time_us"] if start else first_us,
        end_us=events[-1]["time_us"],
        authority=Authority.EVENTS if start else Authority.EVIDENCE,
        state=end["state"] if end else None,
        has_ended=end is not None,
        hosts=expand_hosts(hosts),
        gpu_indices=expand_gpu_indices(";".join({e["gpu_indices"] or "" for e in events})),
        steps=STEP_ROWS.from_rows(rows),
        phases=[
            Phase(Entry(event["event"]), _began_us(event), event["time_us"])
            for event in events
            if event["event"] in _PHASES
        ],
        notes=[] if is_numbered else [_UNNUMBERED],
    )
    for event in events:
        attempt.settings |= labels_of(event)
        if event["event"] == "checkpoint":
            done = (s["step"] for s in reversed(steps) if s["time_us"] <= event["time_us"])
            stated = event["step"] if is_numbered else None
            attempt.saved_steps.append(next(done, 0) if stated is None else stated)
    return attempt


def _step_rows(
    steps: list[Event], start_us: int | None, restored: list[int], is_numbered: bool
) -> list[dict[str, Any]]:
    if not steps:
        return []
    strides = [later["step"] - earlier["step"] for earlier, later in pairwise(steps)]
    gaps_us = [later["time_us"] - earlier["time_us"] for earlier, later in pairwise(steps)]
    usual_us = median_low([gap // n for gap, n in zip(gaps_us, strides, strict=True)] or [0])
    first = steps[0]
    first_us = first["time_us"] - _began_us(first) or usual_us

    # A sparse table's first row stands for the steps before it too, as far as they fit.
    stride = median_low(strides or [1])
    since = first["step"] - restored[-1] if restored else first["step"]
    first_count = min(stride, since + (since + 1 == stride and not restored))
    if start_us is not None and usual_us:
        first_count = min(first_count, 1 + (first["time_us"] - first_us - start_us) // usual_us)
    first_count = max(first_count, 1)

    rows = []
    cursor_us = first["time_us"] - first_us - usual_us * (first_count - 1)
    if start_us is not None:
        cursor_us = max(cursor_us, start_us)
    for step, count in zip(steps, [first_count, *strides], strict=True):
        if not is_numbered and step["duration_s"] is not None:
            # With no numbers, a gap may hide any number of steps, and stays unknown.
            cursor_us = max(cursor_us, _began_us(step))
        rows.append(
            {
                "step": step["step"],
                "count": count,
                "start_us": cursor_us,
                "end_us": step["time_us"],
                "reported_s": step["duration_s"],
                "tokens": None if step["tokens"] is None else step["tokens"] * count,
                "loss": step["loss"],
            }
        )
        cursor_us = step["time_us"]
    return rows
