"""Who would have told us of a running job's progress, and how far they have got."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from flopledger.analytics.assembly.logs import ASSEMBLERS
from flopledger.analytics.assembly.model import Attempt, Job, Stream
from flopledger.analytics.assembly.running import Present
from flopledger.analytics.progress.hearing import Arrivals
from flopledger.core.facts import LIVE_TRAINER, job_voice, pause_voice
from flopledger.core.frames import US_PER_S
from flopledger.core.hosts import short_host
from flopledger.core.sdk import SDK_FORMAT

CURRENT_WITHIN_US = 90 * US_PER_S
# A collector polls a log every 5 s and batches for 1 s.
_USUAL_DELAY_US = 10 * US_PER_S
# A request that times out is sent again after about this long, so a backlog can pause so.
_STUCK_BACKLOG_US = 90 * US_PER_S
_LOGS = (LIVE_TRAINER, *ASSEMBLERS)


class Witness(NamedTuple):
    overdue_us: int
    vouched_us: int
    heard_us: int
    """Its latest word of any kind."""

    def sees_a_stall(self, now_us: int) -> bool:
        is_current = now_us - self.vouched_us < CURRENT_WITHIN_US
        has_waited = self.vouched_us >= self.overdue_us - _USUAL_DELAY_US
        return is_current and has_waited and now_us >= self.overdue_us


def is_pausing(job: Job, since_us: int, present: Present) -> bool:
    """Whether the trainer's heartbeats have spoken of a checkpoint or evaluation since then."""
    return any(present.hearing.heard_us(pause_voice(name)) > since_us for name in _names(job))


def silent_hosts(attempt: Attempt, present: Present) -> list[str]:
    heard_us = {host: present.hearing.heard_us(short_host(host)) for host in attempt.hosts}
    return [
        host
        for host, at_us in heard_us.items()
        if at_us > (attempt.start_us or 0) and present.now_us - at_us >= CURRENT_WITHIN_US
    ]


def witnesses(
    job: Job,
    streams: Mapping[int, Stream],
    progress_us: int,
    allowed_us: int,
    present: Present,
    *,
    is_traced: bool,
) -> Iterator[Witness]:
    """One for the steps and one for the collectives. Either can prove a stall."""
    attempt, hearing, now_us = job.attempts[-1], present.hearing, present.now_us
    own = [streams[stream] for stream in job.streams if streams[stream].is_live]

    def witness(
        names: Sequence[str], arrivals: Sequence[Arrivals], wait_us: int, quorum: int
    ) -> Witness:
        # While progress still arrives, however old it is, what is newer may lie behind it.
        arrived_us = max((one.last_us for one in arrivals), default=0)
        overdue_us = max(progress_us, arrived_us - _USUAL_DELAY_US) + wait_us
        vouched_us = sorted((hearing.vouched_us(name, now_us) for name in names), reverse=True)
        heard_us = sorted(map(hearing.heard_us, names), reverse=True)
        if not names:
            return Witness(overdue_us, 0, arrived_us)
        return Witness(overdue_us, vouched_us[quorum - 1], max(heard_us[quorum - 1], arrived_us))

    def arrivals_of(keys: Sequence[int | str]) -> list[Arrivals]:
        return [hearing.arrivals[key] for key in keys if key in hearing.arrivals]

    if not (is_traced and attempt.steps.is_empty()):
        logs = _of_this_attempt([s for s in own if s.format in _LOGS], attempt, present)
        trainers = (s.stream for s in own if s.format == SDK_FORMAT)
        arrivals = arrivals_of([*(log.stream for log in logs), *trainers, *_names(job)])
        burst_us = 2 * max((one.usual_gap_us for one in arrivals), default=0)
        names, quorum = _reporters(job, logs, present)
        yield witness(names, arrivals, max(allowed_us, burst_us), quorum)
    if is_traced:
        traces = _of_this_attempt(
            [s for s in own if s.format == "nccl_inspector"], attempt, present
        )
        arrivals = arrivals_of([trace.stream for trace in traces])
        lag_us = max(((one.last_us, one.lag_us) for one in arrivals), default=(0, 0))[1]
        stuck_us = _STUCK_BACKLOG_US if lag_us > 3 * _USUAL_DELAY_US else 0
        # Collectives stop on every host together, so any one collector can tell.
        hosts = sorted({short_host(trace.host) for trace in traces if trace.host})
        yield witness(hosts, arrivals, allowed_us + stuck_us + unsampled_us(traces), 1)


def unsampled_us(streams: Sequence[Stream]) -> int:
    return 2 * max((s.sampling_us[1] for s in streams if s.sampling_us), default=0)


def _names(job: Job) -> set[str]:
    return {job.job_id, *job.aliases}


def _of_this_attempt(streams: list[Stream], attempt: Attempt, present: Present) -> list[Stream]:
    """An earlier attempt's hosts have gone on to other work, and can tell nothing of this one."""
    arrivals, start_us = present.hearing.arrivals, attempt.start_us or 0
    held = set(map(short_host, attempt.hosts))
    active = [s for s in streams if s.stream in arrivals and arrivals[s.stream].last_us >= start_us]
    return active or [s for s in streams if short_host(s.host) in held] or streams


def _reporters(job: Job, logs: list[Stream], present: Present) -> tuple[list[str], int]:
    """Those whose word counts for the steps, and how many of them must give it."""
    attempt, hearing = job.attempts[-1], present.hearing
    voices = [job_voice(name) for name in _names(job)]
    if any(hearing.heard_us(voice) > (attempt.start_us or 0) for voice in voices):
        return voices, 1
    if hosts := sorted({short_host(log.host) for log in logs if log.host}):
        return hosts, len(hosts)
    # Events do not say where they come from. One dead node must not hide the hang that it causes.
    hosts = [host for host in map(short_host, attempt.hosts) if hearing.heard_us(host)]
    return hosts, len(hosts) // 2 + 1
