"""A scheduler's events to attempts. A holding is one Slurm record, or one pod on its node.

Holdings that overlap make one attempt, and a holding that starts after another has ended begins
the next. An allocation that never starts, such as the pods' owner, can still say why they ended.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from flopledger.analytics.assembly.model import ORDERLY_STATES, Attempt, Authority, Job
from flopledger.core.frames import US_PER_S
from flopledger.core.hosts import expand_gpu_indices, expand_hosts

Event = dict[str, Any]

# A gang's pods fail within this of one another, and their owner says so within this too.
_TOGETHER_US = 120 * US_PER_S
# Something removed the pod, and the pod does not know what.
_UNEXPLAINED = (None, "CANCELLED")
_PARTLY_ENDED = "Some pods of the running attempt have ended, so its GPU time is an upper bound."


@dataclass(frozen=True)
class _Holding:
    start: Event
    start_us: int
    submit_us: int | None
    end_us: int | None
    state: str | None

    def is_over_by(self, time_us: int) -> bool:
        return self.end_us is not None and self.end_us <= time_us


def is_schedulers(event: Event) -> bool:
    return bool(event["allocation"]) and event["event"] in ("submit", "start", "end")


def add_attempts(job: Job, events: list[Event]) -> None:
    """`events` are in order of time."""
    by_allocation: dict[str, list[Event]] = defaultdict(list)
    for event in events:
        by_allocation[event["allocation"]].append(event)
    held: list[_Holding] = []
    unstarted: list[Event] = []
    for own in by_allocation.values():
        found = list(_holdings(own))
        held += found
        unstarted += [] if found else own
    verdicts = [event for event in unstarted if event["event"] == "end"]
    attempts = [_attempt(gang, verdicts) for gang in _gangs(held)]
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
    for restart_us in (event["time_us"] for event in starts):
        if start_us < restart_us and (not end or restart_us < end["time_us"]):
            yield _Holding(start, start_us, submit_us, restart_us, "FAILED")
            start_us = restart_us
    end_us = max(end["time_us"], start_us) if end else None
    yield _Holding(start, start_us, submit_us, end_us, end["state"] if end else None)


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
    return Attempt(
        start_us=mean_us(starts_us),
        end_us=mean_us(ends_us) if has_ended else max(starts_us + ends_us),
        authority=Authority.SCHEDULER,
        submit_us=min((h.submit_us for h in gang if h.submit_us is not None), default=None),
        state=_state(gang, verdicts) if has_ended else "RUNNING",
        has_ended=has_ended,
        record=(first["cluster"], first["job"], True),
        allocated_gpus=None if None in counts else sum(counts),
        hosts=list(dict.fromkeys(host for h in gang for host in expand_hosts(h.start["hosts"]))),
        gpu_indices=expand_gpu_indices(";".join(h.start["gpu_indices"] for h in gang)),
        notes=[_PARTLY_ENDED] if ends_us and not has_ended else [],
    )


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
