"""From judged checks to findings: which of the nodes that took part is to blame."""

from collections import defaultdict
from collections.abc import Iterator

from flopledger.analytics.findings import DIRECT, INDIRECT, WEAK, Finding
from flopledger.analytics.health.checks import FAILED, MISCONFIGURED, NCCL_TESTS, PASSED, Trial
from flopledger.core.places import Places
from flopledger.core.remedies import describe, take_out

_MAX_BLAMED = 4
_MAX_QUOTED = 4

Hosts = tuple[str, ...]


def check_findings(trials: list[Trial], places: Places) -> dict[str, Finding]:
    """One finding for each suspect, however many of its checks were bad, under a lasting id."""
    runs_of: dict[tuple[str, str, str], list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial.is_bad or trial.verdict == PASSED:
            for host in trial.subject[0]:
                runs_of[host, trial.test, trial.setup].append(trial)
    cases: dict[tuple[str, Hosts, bool], list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial.is_bad or trial.verdict == MISCONFIGURED:
            suspects = _suspects(trial, runs_of)
            for subject in _subjects(trial, suspects, runs_of):
                cases[trial.tool, subject, bool(suspects)].append(trial)
    return {
        f"failed_check {key!r}": _finding(own, key[1] if key[2] else (), runs_of, places)
        for key, own in cases.items()
    }


RunsOf = dict[tuple[str, str, str], list[Trial]]


def _elsewhere(host: str, trial: Trial, runs_of: RunsOf) -> list[Trial]:
    return [run for run in runs_of[host, trial.test, trial.setup] if run.hosts != trial.hosts]


def _suspects(trial: Trial, runs_of: RunsOf) -> Hosts:
    """A host that does well with most other partners is cleared."""
    if len(trial.hosts) <= 1 or trial.error_hosts:
        return trial.error_hosts or trial.hosts

    def is_cleared(host: str) -> bool:
        others = _elsewhere(host, trial, runs_of)
        return 2 * sum(run.is_bad for run in others) < len(others)

    return tuple(host for host in trial.hosts if not is_cleared(host))


def _subjects(trial: Trial, suspects: Hosts, runs_of: RunsOf) -> Iterator[Hosts]:
    """Suspects that are each bad with other partners too are each a case of their own."""
    if len(suspects) > 1 and all(len(_elsewhere(host, trial, runs_of)) > 1 for host in suspects):
        yield from ((host,) for host in suspects)
    else:
        yield suspects or trial.subject[0]


def _finding(bad: list[Trial], suspects: Hosts, runs_of: RunsOf, places: Places) -> Finding:
    first = min(bad, key=lambda trial: (trial.verdict != FAILED, not trial.is_bad))
    times_us = [trial.time_us for trial in bad if trial.time_us]
    at_us = max(times_us, default=None)
    located = [places.locate(host, at_us) for host in suspects or first.hosts]
    where = ", ".join(map(describe, located)) or f"the node of {first.path.rpartition('/')[2]}"
    if len(located) > _MAX_BLAMED:
        where = f"{len(located):,} nodes"
    indices = sorted({t.gpu_index for t in bad if t.is_bad and t.gpu_index is not None})
    if indices:
        where = f"GPU {', '.join(map(str, indices))} of {where}"
    tests = ", ".join(list(dict.fromkeys(trial.test for trial in bad))[:_MAX_QUOTED])
    outcome = "was slow" if first.is_bad and first.verdict != FAILED else "failed"
    runs = len({trial.check_id for trial in bad})
    tool = "nccl-tests" if first.tool == NCCL_TESTS else "dcgmi diag"
    is_blamed = first.is_bad and 0 < len(suspects) <= _MAX_BLAMED
    has_passed = all(_has_passed_since(trial, runs_of) for trial in bad)
    host = located[0].host if located else None
    quoted = (
        f"{t.test} in {t.path.rpartition('/')[2]}: {' '.join(t.reasons[:2]) or t.verdict}"
        for t in (first, *bad)
    )
    return Finding(
        kind="failed_check",
        summary=f"{tool} ({tests}) {outcome} on {where}{f' in {runs:,} runs' if runs > 1 else ''}.",
        action="Nothing now: it has passed the same test since."
        if has_passed
        else _action(first, suspects, places, at_us),
        confidence=WEAK
        if has_passed
        else DIRECT
        if first.verdict == FAILED and len(located) < 2
        else INDIRECT,
        hosts=[place.host for place in located] if is_blamed else [],
        gpus=[places.gpu_of(host, at_us, index=n) or f"{host}/{n}" for n in indices]
        if host
        else [],
        start_us=min(times_us, default=None),
        end_us=at_us,
        evidence=list(dict.fromkeys(quoted))[:_MAX_QUOTED],
    )


def _has_passed_since(trial: Trial, runs_of: RunsOf) -> bool:
    return trial.time_us is not None and any(
        run.subject == trial.subject and not run.is_bad and (run.time_us or 0) > trial.time_us
        for run in runs_of[trial.subject[0][0], trial.test, trial.setup]
    )


def _action(first: Trial, suspects: Hosts, places: Places, at_us: int | None) -> str:
    if not first.is_bad:
        return "Correct the node's set-up as the message says, and run the check again."
    if not first.hosts:
        return (
            "Run it again, and take the node out of service if it recurs. The output names no "
            "node: put the node's name in the file's, or add a `hostname` key."
        )
    if not suspects:
        return "Each does well with other partners: check the switches and cables between them."
    if len(suspects) > 1:
        return "Run it on each node alone, and with a partner known to be good, to tell which."
    removal = take_out([places.locate(suspects[0], at_us)], f"failed {first.test}")
    return f"Read its kernel log, and have it repaired if a second run agrees. {removal}"
