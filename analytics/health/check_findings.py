"""From judged checks to findings: which of the nodes that took part is to blame."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from flopledger.analytics.findings import DIRECT, INDIRECT, WEAK, Finding
from flopledger.analytics.health.checks import FAILED, MISCONFIGURED, NCCL_TESTS, PASSED, Trial
from flopledger.core.places import Places
from flopledger.core.remedies import describe, take_out

_MAX_BLAMED = 4
_MAX_QUOTED = 4
# A node is suspect when its runs with other partners are bad this much more often than the rest.
_WORSE_BY = 0.4

Hosts = tuple[str, ...]


def check_findings(trials: list[Trial], places: Places) -> dict[str, Finding]:
    """One finding for each suspect, however many of its checks were bad, under a lasting id."""
    record = _Record(trials)
    cases: dict[tuple[str, Hosts, str], list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial.is_bad or trial.verdict == MISCONFIGURED:
            for suspects in record.suspects(trial):
                # With every node cleared, the case is that of the network between them.
                rest = "" if suspects else trial.family if trial.hosts else trial.path
                cases[trial.tool, suspects, rest].append(trial)
    return {
        f"failed_check {key!r}": _finding(own, key[1], record, places) for key, own in cases.items()
    }


class _Record:
    """How each node, and all of them, did in like runs."""

    def __init__(self, trials: list[Trial]) -> None:
        self._runs: dict[tuple[str, tuple[str, ...]], list[Trial]] = defaultdict(list)
        self._totals: Counter[tuple[tuple[str, ...], bool]] = Counter()
        for trial in trials:
            if trial.is_bad or trial.verdict == PASSED:
                self._totals[trial.likeness, trial.is_bad] += 1
                for host in trial.subject[0]:
                    self._runs[host, trial.likeness].append(trial)

    def suspects(self, trial: Trial) -> Iterator[Hosts]:
        """Each node that is bad with other partners too, or else those never tried with any."""
        if len(trial.hosts) <= 1 or trial.error_hosts:
            yield trial.error_hosts or trial.hosts
            return
        verdicts = {host: self._is_worse(host, trial) for host in trial.hosts}
        proven: list[Hosts] = [(host,) for host, is_worse in verdicts.items() if is_worse]
        yield from proven or [tuple(host for host in verdicts if verdicts[host] is None)]

    def _is_worse(self, host: str, trial: Trial) -> bool | None:
        own = self._runs[host, trial.likeness]
        others = [run.is_bad for run in own if run.hosts != trial.hosts]
        if not others:
            return None
        bad, good = (self._totals[trial.likeness, is_bad] for is_bad in (True, False))
        rest_bad = (bad - sum(run.is_bad for run in own)) / max(bad + good - len(own), 1)
        return sum(others) / len(others) > max(rest_bad + _WORSE_BY, 0.5)

    def has_passed_since(self, trial: Trial) -> bool:
        return trial.time_us is not None and any(
            run.subject == trial.subject and not run.is_bad and (run.time_us or 0) > trial.time_us
            for run in self._runs[trial.subject[0][0], trial.likeness]
        )


def _finding(bad: list[Trial], suspects: Hosts, record: _Record, places: Places) -> Finding:
    bad = sorted(bad, key=lambda t: (t.verdict != FAILED, not t.is_bad, t.path, t.test))
    first = bad[0]
    times_us = [trial.time_us for trial in bad if trial.time_us]
    at_us = max(times_us, default=None)
    hosts = suspects or sorted({host for trial in bad for host in trial.hosts})
    located = [places.locate(host, at_us) for host in hosts]
    where = ", ".join(map(describe, located)) or f"the node of {_file(first)}"
    if len(located) > _MAX_BLAMED:
        where = f"{len(located):,} nodes"
    indices = sorted({t.gpu_index for t in bad if t.is_bad and t.gpu_index is not None})
    if indices:
        where = f"GPU {', '.join(map(str, indices))} of {where}"
    if (runs := len({trial.check_id for trial in bad})) > 1:
        where += f" in {runs:,} runs"
    tool = "nccl-tests" if first.tool == NCCL_TESTS else "dcgmi diag"
    tests = ", ".join(list(dict.fromkeys(trial.test for trial in bad))[:_MAX_QUOTED])
    outcome = "was slow" if first.is_bad and first.verdict != FAILED else "failed"
    quoted = (f"{t.test} in {_file(t)}: {' '.join(t.reasons[:2]) or t.verdict}" for t in bad)
    finding = Finding(
        kind="failed_check",
        summary=f"{tool} ({tests}) {outcome} on {where}.",
        action=_action(first, suspects, places, at_us),
        confidence=DIRECT if first.verdict == FAILED and len(located) < 2 else INDIRECT,
        start_us=min(times_us, default=None),
        end_us=at_us,
        evidence=list(dict.fromkeys(quoted))[:_MAX_QUOTED],
    )
    if first.is_bad and 0 < len(suspects) <= _MAX_BLAMED:
        finding.hosts = [place.host for place in located]
        host = finding.hosts[0]
        finding.gpus = [places.gpu_of(host, at_us, index=n) or f"{host}/{n}" for n in indices]
    if all(map(record.has_passed_since, bad)):
        finding.action, finding.confidence = "Nothing now: it has passed the test since.", WEAK
    return finding


def _file(trial: Trial) -> str:
    return trial.path.rpartition("/")[2]


def _action(first: Trial, suspects: Hosts, places: Places, at_us: int | None) -> str:
    if not first.is_bad:
        return "Correct the node's set-up as the message says, and run the check again."
    if not (first.hosts or suspects):
        return (
            "Run it again, and take the node out of service if it recurs. The output names no "
            "node: put the node's name in the file's."
        )
    if not suspects:
        return "No node is worse than the rest: check the switches and cables between them."
    if len(suspects) > 1:
        return "Run it on each node alone, and with a partner known to be good, to tell which."
    removal = take_out([places.locate(suspects[0], at_us)], f"failed {first.test}")
    return f"Read its kernel log, and have it repaired if a second run agrees. {removal}"
