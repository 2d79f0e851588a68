"""A scheduler's events to attempts. A holding is one Slurm record, or one pod on its node.

Holdings that overlap make one attempt, and a holding that starts after another has ended begins
the next. An allocation that never starts, such as the pods' owner, can still say why they ended.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from flopledger.analytics.assembly.event_steps import Event
from flopledger.analytics.assembly.model import (
    ORDERLY_STATES,
    Attempt,
    Authority,
    Job,
    SchedulerRecord,
)
from flopledger.analytics.assembly.scheduler_signs import signs_of
from flopledger.core.frames import US_PER_S
from flopledger.core.hosts import expand_gpu_indices, expand_hosts

# A gang's pods fail within this of one another, and their owner says so within this too.
_TOGETHER_US = 120 * US_PER_S
# Something removed the pod, and the pod does not know what.
_UNEXPLAINED = (None, "CANCELLED")
_FROM_OWNER = (
    "No pod of this job is in the inputs, so its GPUs are those that it asked for, counted from "
    "when its controller started it."
)
_PARTLY_ENDED = "Some pods of the running attempt have ended, so its GPU time is an upper bound."


@dataclass(frozen=True)
class _Holding:
    start: Event
    start_us: int
    submit_us: int | None
    end_us: int | None
    state: str | None
    end: Event | None = None
    """What told of its end."""
    seen_us: int | None = None
    """When a saved snapshot last showed it running."""

    def is_over_by(self, time_us: int) -> bool:
        return self.end_us is not None and self.end_us <= time_us


def is_schedulers(event: Event) -> bool:
    return bool(event["allocation"]) and event["event"] in ("submit", "start", "running", "end")


def add_attempts(job: Job, events: list[Event]) -> None:
    """`events` are in order of time."""
    by_allocation: dict[str, list[Event]] = defaultdict(list)
    for event in events:
        by_allocation[event["allocation"]].append(event)
    held: list[_Holding] = []
    unstarted: list[Event] = []
    has_pods = any(e["event"] == "start" and e["reason"] != "owner" for e in events)
    for own in by_allocation.values():
        is_estimate = any(event["reason"] == "owner" for event in own)
        found = [] if is_estimate and has_pods else list(_holdings(own))
        held += found
        unstarted += [] if found else own
    verdicts = [event for event in unstarted if event["event"] == "end"]
    attempts = [_attempt(gang, verdicts) for gang in _gangs(_closed(held, verdicts))]
    submitted_us = [event["time_us"] for event in events if event["event"] == "submit"]
    if attempts and submitted_us:
        attempts[0].submit_us = submitted_us[0]
    job.attempts += attempts
    if not held:
        job.settings["state"] = (events[-1]["state"] or "") if verdicts else "PENDING"


def _holdings(events: list[Event]) -> Iterator[_Holding]:
    """Where a start or an end was corrected, the later one holds."""
    starts = [event for event in events if event["event"] == "start"]
    if not (firsts := [event for event in starts if event["reason"] != "restart"] or starts[:1]):
        return
    start: Event = firsts[-1] | {"gpu_indices": max(event["gpu_indices"] or "" for event in starts)}
    end = next((event for event in reversed(events) if event["event"] == "end"), None)
    submit_us = next((event["time_us"] for event in events if event["event"] == "submit"), None)
    start_us = start["time_us"]
    for restart_us, restart in ((event["time_us"], event) for event in starts):
        if start_us < restart_us and (not end or restart_us < end["time_us"]):
            died = restart | {"state": restart["state"] or "FAILED", "reason": ""}
            yield _Holding(start, start_us, submit_us, restart_us, died["state"], died)
            start_us = restart_us
    end_us = max(end["time_us"], start_us) if end else None
    seen_us = max(
        (max(e["time_us"], start_us) for e in events if e["event"] == "running"), default=None
    )
    yield _Holding(start, start_us, submit_us, end_us, end["state"] if end else None, end, seen_us)


def _closed(held: list[_Holding], verdicts: list[Event]) -> list[_Holding]:
    """A pod can vanish between two snapshots. Its owner's verdict or its successor shows that."""
    latest_us = max((one.start_us for one in held), default=0)

    def closed(one: _Holding) -> _Holding:
        if one.end_us is not None or one.seen_us is None:
            return one
        if latest_us > one.seen_us + (0 if one.start["reason"] == "owner" else _TOGETHER_US):
            return replace(one, end_us=one.seen_us)
        end = next((verdict for verdict in verdicts if verdict["time_us"] > one.seen_us), None)
        return replace(one, end_us=end["time_us"], state=end["state"], end=end) if end else one

    return list(map(closed, held))


def _gangs(held: list[_Holding]) -> Iterator[list[_Holding]]:
    gang: list[_Holding] = []
    first_end_us = float("inf")
    for one in sorted(held, key=lambda h: (h.start_us, h.end_us is None, h.end_us)):
        cut_us = one.start_us
        if first_end_us <= cut_us:
            done = [h for h in gang if h.is_over_by(cut_us) or _is_doomed(h, cut_us)]
            going = [h for h in gang if not (h.is_over_by(cut_us) or _is_doomed(h, cut_us))]
            yield [*done, *(replace(h, end_us=cut_us, state="COMPLETED") for h in going)]
            gang = [replace(h, start_us=cut_us, submit_us=None) for h in going]
            first_end_us = min((h.end_us for h in gang if h.end_us), default=float("inf"))
        gang.append(one)
        first_end_us = min(first_end_us, float("inf") if one.end_us is None else one.end_us)
    if gang:
        yield gang


def _is_doomed(holding: _Holding, cut_us: int) -> bool:
    """It was still terminating when the next attempt's first pod was placed."""
    return holding.is_over_by(cut_us + _TOGETHER_US) and holding.state not in ORDERLY_STATES


def _attempt(gang: list[_Holding], verdicts: list[Event]) -> Attempt:
    counts = [holding.start["gpus"] for holding in gang]
    weights = [gpus or 1 for gpus in counts]
    ends_us = [holding.end_us for holding in gang if holding.end_us is not None]
    has_ended = len(ends_us) == len(gang)

    def mean_us(times_us: list[int]) -> int:
        # With these as its start and end, an attempt's GPU time is exactly its pods' sum.
        return int(sum(t * w for t, w in zip(times_us, weights, strict=True)) // sum(weights))

    starts_us = [holding.start_us for holding in gang]
    first = gang[0].start
    seen_us = [holding.seen_us for holding in gang if holding.seen_us is not None]
    state = _state(gang, verdicts) if has_ended else "RUNNING"
    told = (one.end for one in sorted(gang, key=lambda one: one.end_us or 0) if one.end)
    end = next((event for event in (*told, *reversed(verdicts)) if event["state"] == state), None)
    notes = [_PARTLY_ENDED] if ends_us and not has_ended else []
    return Attempt(
        start_us=mean_us(starts_us),
        end_us=mean_us(ends_us) if has_ended else max(starts_us + ends_us + seen_us),
        authority=Authority.SCHEDULER,
        submit_us=min((h.submit_us for h in gang if h.submit_us is not None), default=None),
        state=state,
        signs=signs_of(end, end["time_us"]) if end else [],
        failed_node=_failed_node(gang) if state == "NODE_FAIL" else None,
        has_ended=has_ended,
        record=SchedulerRecord(first["cluster"], first["job"], is_from_events=True),
        allocated_gpus=None if None in counts else sum(counts),
        hosts=list(dict.fromkeys(host for h in gang for host in expand_hosts(h.start["hosts"]))),
        gpu_indices=expand_gpu_indices(";".join(h.start["gpu_indices"] for h in gang)),
        notes=[*notes, _FROM_OWNER] if first["reason"] == "owner" and any(counts) else notes,
    )


def _failed_node(gang: list[_Holding]) -> str | None:
    """Slurm names it. A pod that its node took down has only that one host."""
    failed = [one for one in gang if one.end and one.state == "NODE_FAIL"]
    named = {one.end["failed_node"] or one.start["hosts"] for one in failed if one.end}
    hosts = [host for hostlist in named for host in expand_hosts(hostlist)]
    return hosts[0] if len(hosts) == 1 else None


def _state(gang: list[_Holding], verdicts: list[Event]) -> str | None:
    """An outside cause comes before the failures that it set off in the other pods."""
    in_order = sorted(gang, key=lambda holding: (holding.end_us, holding.state or ""))
    bad = [holding for holding in in_order if holding.state not in ORDERLY_STATES]
    if not bad:
        return in_order[-1].state
    since_us = max(holding.start_us for holding in gang)
    until_us = (bad[0].end_us or 0) + _TOGETHER_US
    states = [holding.state for holding in bad if holding.is_over_by(until_us)]
    if all(state in (*_UNEXPLAINED, "FAILED") for state in states):
        # Slurm's next record can be cancelled in the queue, which says nothing about this one.
        told = [
            verdict["state"]
            for verdict in verdicts
            if verdict["reason"] and since_us <= verdict["time_us"] <= until_us
        ]
        if told and any(state in _UNEXPLAINED for state in states):
            return str(told[0])
    return min(states, key=lambda state: {"FAILED": 1, "CANCELLED": 2, None: 3}.get(state, 0))
