"""An event table's rows to jobs and their attempts."""

import polars as pl

from flopledger.analytics.assembly import holdings
from flopledger.analytics.assembly.allocations import labels_of
from flopledger.analytics.assembly.event_cuts import PHASES, split_attempts
from flopledger.analytics.assembly.event_steps import Event, began_us, step_rows
from flopledger.analytics.assembly.model import STEP_ROWS, Attempt, Authority, Job, Phase, Sign
from flopledger.analytics.assembly.scheduler_signs import signs_of
from flopledger.analytics.assembly.strays import without_strays
from flopledger.core.failures import cause_of_state, read_reason
from flopledger.core.hosts import expand_gpu_indices, expand_hosts
from flopledger.core.redaction import excerpt
from flopledger.core.results import Entry

# At one instant, work finishes, then its attempt ends, and only then can the next begin.
_ORDER_AT_A_TIE = {"step": 0, "end": 2, "submit": 3, "start": 4}
_UNNUMBERED = "The step events have no numbers; each was counted as one step."
_STRAYS = "Times over a year from the rest were not used, in {} of its events. Check the clocks."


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
    events, strays = without_strays(events)
    scheduled = [event for event in events if holdings.is_schedulers(event)]
    _add_attempts(job, [event for event in events if not holdings.is_schedulers(event)])
    if scheduled:
        holdings.add_attempts(job, scheduled)
    if strays and job.attempts:
        job.attempts[0].notes.append(_STRAYS.format(strays))
    return job


def _add_attempts(job: Job, events: list[Event]) -> None:
    has_steps = any(event["event"] == "step" for event in events)
    gpus = next((event["gpus"] for event in events if event["gpus"] is not None), None)
    kept_step = 0
    for group in split_attempts(events):
        gpus = next((e["gpus"] for e in reversed(group) if e["gpus"] is not None), gpus)
        if not (active := [event for event in group if event["event"] != "submit"]):
            job.settings["state"] = "PENDING"
            continue
        restored = [e["step"] for e in active if e["event"] == "restore" and e["step"] is not None]
        for earlier in job.attempts:
            earlier.saved_steps += restored  # a checkpoint that loads was saved
        saved = [step for earlier in job.attempts for step in earlier.saved_steps]
        attempt = _attempt(active, kept_step, restored[-1:] or saved)
        attempt.submit_us = next((e["time_us"] for e in group if e["event"] == "submit"), None)
        attempt.allocated_gpus, attempt.is_watched = gpus, has_steps
        if attempt.authority is Authority.EVIDENCE and all(e["event"] == "end" for e in active):
            job.settings["state"] = attempt.state or ""  # it ended in the queue
            continue
        if job.attempts and not job.attempts[-1].has_ended:
            _carry_on(job.attempts[-1], attempt)
        job.attempts.append(attempt)
        reached = attempt.saved_steps if attempt.has_failed else [attempt.last_step or 0]
        kept_step = max([kept_step, *reached])


def _carry_on(earlier: Attempt, attempt: Attempt) -> None:
    """With neither an end nor a start between them, the GPUs were held all along."""
    goes_on = (attempt.first_step or 0) > (earlier.last_step or 0)
    if goes_on and attempt.allocated_gpus != earlier.allocated_gpus:
        earlier.state = "RESIZING"
    if attempt.authority is Authority.EVIDENCE:
        attempt.start_us = max(attempt.start_us or 0, earlier.end_us or 0)
        attempt.end_us = max(attempt.end_us or 0, attempt.start_us)
        attempt.authority = earlier.authority
        if earlier.authority is Authority.EVENTS:
            earlier.end_us = attempt.start_us
        if not attempt.hosts and attempt.allocated_gpus == earlier.allocated_gpus:
            attempt.hosts, attempt.gpu_indices = earlier.hosts, earlier.gpu_indices


def _attempt(events: list[Event], kept_step: int, checkpoints: list[int]) -> Attempt:
    start = next((event for event in events if event["event"] == "start"), None)
    end = events[-1] if events[-1]["event"] == "end" else None
    steps = [event for event in events if event["event"] == "step"]
    is_numbered = all(step["step"] is not None for step in steps)
    if not is_numbered:
        steps = [step | {"step": kept_step + n} for n, step in enumerate(steps, 1)]
    rows = step_rows(steps, start["time_us"] if start else None, checkpoints, is_numbered)
    first_us = min([*map(began_us, events), *(row["start_us"] for row in rows[:1])])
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
            Phase(Entry(event["event"]), began_us(event), event["time_us"])
            for event in events
            if event["event"] in PHASES
        ],
        notes=[] if is_numbered else [_UNNUMBERED],
    )
    attempt.failed_node = end["failed_node"] if end else None
    if end and (end["failed_node"] or end["exit_code"] or end["signal"]):
        attempt.signs += signs_of(end, end["time_us"])
    if end and end["reason"]:
        cause = read_reason(end["reason"]) or cause_of_state(end["state"])
        attempt.signs.append(Sign(cause, end["time_us"], excerpt(end["reason"])))
    for event in events:
        attempt.settings |= labels_of(event)
        if event["event"] == "checkpoint":
            done = (s["step"] for s in reversed(steps) if s["time_us"] <= event["time_us"])
            stated = event["step"] if is_numbered else None
            attempt.saved_steps.append(next(done, 0) if stated is None else stated)
    return attempt
