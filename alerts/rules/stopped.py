"""A job that makes no progress: it has stalled, died, or keeps dying."""

import re
import shlex
from collections.abc import Iterator
from typing import Annotated, ClassVar

from msgspec import Meta

from flopledger.alerts.rules.base import Count, JobRule, Seconds, us
from flopledger.alerts.scene import Row, Run, Scene, ended_us, was_cancelled
from flopledger.alerts.symptoms import Severity, Suspects, Symptom
from flopledger.alerts.wording import clock, length, listed
from flopledger.core.frames import US_PER_S
from flopledger.core.patience import Patience
from flopledger.core.results import Cause

_PATIENCE = Patience()
# A culprit's first sign can come a little before the last step that others finish.
_LEAD_US = 300 * US_PER_S
_SLURM_ID = re.compile(r"\d+(_\d+)?", re.ASCII)
_GIVEN_BACK = (Cause.PREEMPTED, Cause.REQUEUED)


class JobStalled(JobRule, frozen=True, kw_only=True):
    severity: Severity = "critical"
    resolve_after_s: Seconds = 30
    min_s: Annotated[float, Meta(ge=1, le=86_400)] = _PATIENCE.min_s
    gaps: Annotated[float, Meta(gt=0, le=1000)] = _PATIENCE.gaps
    startup_s: Seconds = _PATIENCE.startup_s
    pause_s: Seconds = _PATIENCE.pause_s

    PRECEDENCE: ClassVar[int] = 3

    @property
    def patience(self) -> Patience:
        return Patience(self.min_s, self.gaps, self.startup_s, self.pause_s)

    def of_job(self, run: Run, scene: Scene) -> Iterator[Symptom]:
        attempts = {attempt["attempt"]: attempt for attempt in run.attempts}
        for stretch in run.progress:
            if stretch["silence"] != "stalled" or not (attempt := attempts.get(stretch["attempt"])):
                continue
            since_us, until_us = stretch["end_us"], stretch["resumed_us"] or ended_us(attempt)
            seen_us = until_us or attempt["end_us"]
            suspects = _culprit(run, scene, attempt, since_us, seen_us) or _silent(stretch)
            allowed = length((stretch["overdue_us"] - since_us) / US_PER_S)
            yield self.symptom(
                run.subject,
                since_us=since_us,
                due_us=max(stretch["overdue_us"], since_us + us(self.min_s)),
                until_us=until_us,
                seen_us=seen_us,
                summary=_stall_summary(stretch),
                action="" if suspects.remedy else _restart_advice(run.job["job_id"]),
                evidence=(f"It was allowed {allowed} for {stretch['allowed_for']}.",),
                suspects=suspects,
                lost_gpu_hours_per_hour=attempt["gpus"],
            )


class RunDown(JobRule, frozen=True, kw_only=True):
    severity: Severity = "critical"
    for_s: Seconds = 0
    requeue_s: Seconds = 3600
    min_unproven_gpus: Count = 8

    PRECEDENCE: ClassVar[int] = 1

    def reach_s(self) -> float:
        return max(self.for_s, self.requeue_s)

    def of_job(self, run: Run, scene: Scene) -> Iterator[Symptom]:
        last_stretches = {stretch["attempt"]: stretch for stretch in run.progress}
        for attempt in run.attempts:
            stretch = last_stretches.get(attempt["attempt"], {})
            had_stalled = stretch.get("silence") == "stalled"
            if attempt["cause"] in (None, Cause.COMPLETED) or was_cancelled(attempt):
                continue
            if had_stalled or attempt["is_interruption"]:
                wait_s = 0 if had_stalled else self.for_s
            elif attempt["cause"] in _GIVEN_BACK:
                wait_s = self.requeue_s
            else:
                continue
            if not _matters(run, attempt, self.min_unproven_gpus):
                continue
            end_us = attempt["end_us"]
            since_us = stretch["end_us"] if had_stalled else end_us
            suspects = _culprit(run, scene, attempt, since_us, end_us)
            yield self.symptom(
                run.subject,
                since_us=since_us,
                due_us=end_us + us(wait_s),
                until_us=_recovered_us(run, end_us),
                seen_us=end_us + us(wait_s),
                summary=f"Attempt {attempt['attempt']} ended at {clock(end_us)} "
                f"({_ending(attempt)}), and the run has not progressed since.",
                action="" if suspects.remedy else _after_a_death(run, attempt),
                evidence=tuple(filter(None, [attempt["cause_detail"]])),
                suspects=suspects,
                lost_gpu_hours_per_hour=attempt["gpus"],
            )


class CrashLoop(JobRule, frozen=True, kw_only=True):
    severity: Severity = "critical"
    resolve_after_s: Seconds = 600
    failures: Annotated[int, Meta(ge=2)] = 3
    steady_s: Seconds = 600
    min_unproven_gpus: Count = 8

    PRECEDENCE: ClassVar[int] = 0

    def of_job(self, run: Run, scene: Scene) -> Iterator[Symptom]:
        streak: list[Row] = []
        for attempt in run.attempts:
            if not attempt["is_interruption"] or was_cancelled(attempt):
                streak = []
                continue
            is_short = _useful_us(run, attempt) < us(self.steady_s)
            follows = bool(streak) and attempt["start_us"] >= streak[-1]["end_us"] - _LEAD_US
            streak = [*streak, attempt] if is_short and follows else [attempt]
            if len(streak) < self.failures or not _matters(run, attempt, self.min_unproven_gpus):
                continue
            end_us = attempt["end_us"]
            yield self.symptom(
                run.subject,
                since_us=streak[0]["end_us"],
                due_us=end_us,
                until_us=_recovered_us(run, end_us),
                seen_us=end_us,
                summary=f"{len(streak)} attempts in a row have failed since "
                f"{clock(streak[0]['end_us'])}, the last with {_ending(attempt)}.",
                action="Restarting is not curing it: hold the job, and find the cause.",
                evidence=tuple(
                    f"Attempt {one['attempt']}: {one['cause_detail'] or _ending(one)}"
                    for one in reversed(streak[-3:])
                ),
                suspects=_culprit(run, scene, attempt, attempt["start_us"], end_us),
                lost_gpu_hours_per_hour=attempt["gpus"],
            )


def _matters(run: Run, attempt: Row, min_unproven_gpus: int) -> bool:
    """Small jobs that fail before they have done anything are a cluster's daily noise."""
    has_worked = any(start_us <= attempt["end_us"] for start_us, _ in run.worked_us)
    return has_worked or (attempt["gpus"] or 0) >= min_unproven_gpus


def _useful_us(run: Run, attempt: Row) -> int:
    """With no evidence of progress either way, all of it."""
    first_us, last_us = int(attempt["start_us"]), int(attempt["end_us"])
    if not run.progress:
        return last_us - first_us
    return sum(max(min(end, last_us) - max(start, first_us), 0) for start, end in run.worked_us)


def _recovered_us(run: Run, after_us: int) -> int | None:
    ends_us = (
        attempt["end_us"]
        for attempt in run.attempts
        if attempt["end_us"] > after_us
        and (attempt["cause"] == Cause.COMPLETED or was_cancelled(attempt))
    )
    return min(filter(None, (run.resumed_us(after_us), *ends_us)), default=None)


def _culprit(run: Run, scene: Scene, attempt: Row, from_us: int, to_us: int) -> Suspects:
    """A fault of the hardware comes before the hang that it sets off."""
    for kind in ("gpu_fault", "hang"):
        for finding in run.findings:
            is_then = max(from_us - _LEAD_US, attempt["start_us"]) <= finding["start_us"] <= to_us
            could_stop_it = kind == "hang" or finding["is_fatal"]
            is_its = (is_then and could_stop_it) or finding["attempt"] == attempt["attempt"]
            if finding["kind"] == kind and is_its and (suspects := scene.suspects(finding)):
                return suspects
    return Suspects()


def _silent(stretch: Row) -> Suspects:
    if not (hosts := stretch["silent_hosts"]):
        return Suspects()
    return Suspects(hosts=tuple(hosts), reason=f"The collector on {listed(hosts)} has stopped too.")


def _stall_summary(stretch: Row) -> str:
    since = clock(stretch["end_us"])
    if stretch["start_us"] is None:
        return f"Attempt {stretch['attempt']} has made no step since it started at {since}."
    after = "" if stretch["step"] is None else f", after step {stretch['step']:,}"
    usual = f"; it usually shows some every {length(s)}" if (s := stretch["usual_gap_s"]) else ""
    return f"No progress since {since}{after}{usual}."


def _ending(attempt: Row) -> str:
    cause = None if attempt["cause"] in (Cause.UNKNOWN, Cause.CRASH) else attempt["cause"]
    words = (attempt["state"], cause and cause.replace("_", " "))
    return ", ".join(filter(None, words)) or "no recorded cause"


def _restart_advice(job_id: str) -> str:
    how = f"; under Slurm, `scontrol requeue {job_id}`" if _SLURM_ID.fullmatch(job_id) else ""
    doctor = shlex.join(("flopledger", "doctor", f"--job={job_id}"))
    return f"If it does not resume, restart it{how}. `{doctor}` says what would name the culprit."


def _after_a_death(run: Run, attempt: Row) -> str:
    if attempt is not run.attempts[-1]:
        return "It has been restarted. Check that it reaches a step."
    job_id = run.job["job_id"]
    is_of_slurm = _SLURM_ID.fullmatch(job_id)
    how = f" Under Slurm, `sacct -D -j {job_id}` has its record." if is_of_slurm else ""
    return f"Check that it is queued again, and resubmit it if not.{how}"
