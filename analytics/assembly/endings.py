"""How and when a logged attempt began and ended."""

from collections.abc import Sequence

from flopledger.analytics.assembly.log_facts import Fact, of_kind
from flopledger.analytics.assembly.model import ORDERLY_STATES, Attempt, Sign
from flopledger.core.facts import Kind
from flopledger.core.frames import US_PER_HOUR, US_PER_S
from flopledger.core.results import Cause

# A date further than this from a run is about something else, such as a build.
_REACH_US = 12 * US_PER_HOUR
_CLOCK_SLACK_US = 60 * US_PER_S
_CLOCKS_DIFFER = (
    "The batch script's clock disagrees with the trainer's, probably in its time zone, so only "
    "the trainer's timestamps were used."
)


def end_state(facts_after_last_step: Sequence[Fact]) -> str | None:
    ends = of_kind(facts_after_last_step, Kind.END)
    if by_slurm := [fact for fact in ends if fact["name"] == "slurm"]:
        return str(by_slurm[0]["value"])
    saves = of_kind(facts_after_last_step, Kind.SAVE_START, Kind.SAVED)
    died_saving = bool(saves) and saves[-1]["kind"] == Kind.SAVE_START
    by_trainer = [fact for fact in ends if fact["name"] == "trainer"]
    failed = len(by_trainer) < len(ends)
    # Exit handlers print tracebacks after many a finished run.
    if by_trainer and not (failed and died_saving):
        return str(by_trainer[0]["value"])
    return "FAILED" if failed else None


def add_signs(attempt: Attempt, facts_after_last_step: Sequence[Fact]) -> None:
    """The first error of each kind. Those after Slurm's order to stop came of the stopping."""
    for fact in facts_after_last_step:
        if fact["kind"] == Kind.END and fact["name"] == "slurm" and fact["value"] != "FAILED":
            return
        if fact["kind"] == Kind.ERROR:
            _add_sign(attempt, fact)


def _add_sign(attempt: Attempt, error: Fact) -> None:
    if all(sign.cause != error["name"] for sign in attempt.signs):
        attempt.signs.append(Sign(Cause(error["name"]), detail=error["value"]))
    if not error["duration_s"] or attempt.steps.is_empty() or attempt.end_us is None:
        return
    # The watchdog says how long it waited, which may be all that dates the end.
    waited_us, last_us = round(error["duration_s"] * US_PER_S), attempt.steps["end_us"][-1]
    if not attempt.authority and attempt.end_us - last_us < waited_us / 2:
        attempt.end_us = last_us + waited_us


def widen_to_evidence(attempt: Attempt, facts: Sequence[Fact]) -> None:
    """Stretch an attempt from its steps to its first and last timestamp."""
    if attempt.start_us is None or attempt.end_us is None or not attempt.is_dated:
        return
    first_us, last_us = attempt.start_us, attempt.end_us
    near = [f for f in facts if first_us - _REACH_US < (f["time_us"] or 0) < last_us + _REACH_US]
    shell = [f for f in near if f["kind"] == Kind.SHELL_CLOCK or f["name"] == "slurm"]
    shell_lines = {fact["line"] for fact in shell}
    times_us = [first_us, last_us, *(f["time_us"] for f in near if f["line"] not in shell_lines)]
    step_lines = [fact["line"] for fact in of_kind(facts, Kind.STEP)]
    # A container often keeps UTC while the batch script around it prints local time.
    if any(
        (fact["line"] < min(step_lines) and fact["time_us"] > first_us + _CLOCK_SLACK_US)
        or (fact["line"] > max(step_lines) and fact["time_us"] < last_us - _CLOCK_SLACK_US)
        for fact in shell
    ):
        attempt.notes.append(_CLOCKS_DIFFER)
    else:
        times_us += [fact["time_us"] for fact in shell]
    attempt.start_us, attempt.end_us = min(times_us), max(times_us)


def apply_stderr(attempts: Sequence[Attempt], facts: Sequence[Fact]) -> None:
    """Its lines have no order among the steps, so a bare traceback proves nothing."""
    for fact in of_kind(facts, Kind.END):
        time_us = fact["time_us"]
        if time_us is None:
            if fact["name"] != "traceback" and attempts[-1].state is None:
                attempts[-1].state = fact["value"]
            continue
        begun = [a for a in attempts if not a.is_dated or (a.start_us or 0) <= time_us]
        if not begun or (attempt := begun[-1]).state not in (None, "FAILED"):
            continue
        attempt.state = fact["value"]
        if attempt.is_dated and attempt.end_us and 0 < time_us - attempt.end_us < _REACH_US:
            attempt.end_us = time_us
    add_stderr_signs(attempts, facts)


def add_stderr_signs(attempts: Sequence[Attempt], facts: Sequence[Fact]) -> None:
    for attempt, own in _errors_by_attempt(attempts, facts):
        if attempt.state not in ORDERLY_STATES and (attempt.state or attempt is not attempts[-1]):
            add_signs(attempt, own)


def _errors_by_attempt(
    attempts: Sequence[Attempt], facts: Sequence[Fact]
) -> list[tuple[Attempt, list[Fact]]]:
    """An error is dated by the stamps around it. One that steps came after was survived."""
    found: list[list[Fact]] = [[] for _ in attempts]
    waiting: list[Fact] = []
    at = 0 if any(fact["time_us"] for fact in facts) else len(attempts) - 1
    for fact in facts:
        waiting += [fact] if fact["kind"] in (Kind.ERROR, Kind.END) else []
        if not (time_us := fact["time_us"]):
            continue
        before = at
        begun = (
            n for n, a in enumerate(attempts) if not a.is_dated or (a.start_us or 0) <= time_us
        )
        at = max(begun, default=0)
        owner = at if fact["kind"] == Kind.END else before
        progress_us = attempts[owner].progress_us if attempts[owner].is_dated else None
        if fact["kind"] == Kind.END or time_us >= (progress_us or 0):
            found[owner] += waiting
        waiting = []
    found[at] += waiting
    return list(zip(attempts, found, strict=True))
