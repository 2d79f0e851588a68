"""Judge active checks: by their own word, by their shape, against peers and against the past."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from flopledger.analytics.assembly.model import Stream
from flopledger.analytics.health.host_names import host_in_path
from flopledger.core.frames import with_epoch_us
from flopledger.core.hosts import short_host

NCCL_TESTS = "nccl_tests"
PASSED, WARNED, INCOMPLETE, MISCONFIGURED = "passed", "warned", "incomplete", "misconfigured"
SLOW, FAILED = "slow", "failed"
_GRAVITY = (INCOMPLETE, PASSED, WARNED, MISCONFIGURED, SLOW, FAILED)

_SLOW_SHARE = 0.8
# How fast a GPU copies to its host also depends on which socket ran the test.
_SLOW_COPY_SHARE = 0.7
_SPREADS = 3
_MAD_TO_DEVIATION = 1.4826
_MIN_PEERS = 2
_COMPARED_SIZES = 3
# Smaller messages measure latency, which varies from run to run.
_BANDWIDTH_BYTES = 2**24
_COLLAPSE_BYTES = 2**28
_COLLAPSE_SHARE = 0.5


@dataclass
class Trial:
    """One run of nccl-tests, or one test of a diagnostic on one GPU."""

    check_id: str
    tool: str
    test: str
    setup: str
    hosts: tuple[str, ...]
    gpu_index: int | None
    time_us: int | None
    path: str
    verdict: str
    reasons: list[str]
    error_hosts: tuple[str, ...]
    figures: dict[str, float]
    of_peers: float | None = None
    of_history: float | None = None
    compared: dict[str, float] = field(default_factory=dict)
    family: str = ""
    """Nodes whose names differ in more than their last number may be on another network."""

    @property
    def likeness(self) -> tuple[str, ...]:
        return self.test, self.setup, self.family

    @property
    def subject(self) -> tuple[tuple[str, ...], int | None]:
        return self.hosts or (self.path,), self.gpu_index

    @property
    def is_bad(self) -> bool:
        return self.verdict in (SLOW, FAILED)


def judge(
    runs: pl.DataFrame, streams: Mapping[int, Stream], known_hosts: Collection[str]
) -> list[Trial]:
    """`runs` are CHECK_RUNS."""
    rows = with_epoch_us(runs).sort("time_us", "check_id", "test", "gpu_index").to_dicts()
    known = {*known_hosts, *(short_host(host) for row in rows for host in row["hosts"])}
    trials = [
        _trial(row, streams[row["stream"]].path, known) for row in rows if row["stream"] in streams
    ]
    _set_families(trials)
    alike: dict[tuple[str, ...], list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial.verdict in (PASSED, WARNED):
            alike[trial.likeness].append(trial)
    for like in alike.values():
        _compare(like)
        for trial in like:
            _check_shape(trial)
    return trials


def _trial(row: Mapping[str, Any], path: str, known: Collection[str]) -> Trial:
    figures = dict(zip(row["measures"], row["figures"], strict=True))
    compared = {name: value for name, value in figures.items() if value > 0}
    if row["tool"] == NCCL_TESTS:
        sizes = sorted((size for size in compared if int(size) >= _BANDWIDTH_BYTES), key=int)
        compared = {size: figures[size] for size in sizes}
    hosts = row["hosts"] or filter(None, [host_in_path(path, known)])
    return Trial(
        **{
            name: row[name]
            for name in ("check_id", "tool", "test", "setup", "gpu_index", "time_us")
        },
        hosts=tuple(sorted(map(short_host, hosts))),
        path=path,
        verdict=row["status"],
        reasons=list(row["errors"]),
        error_hosts=tuple(sorted(map(short_host, row["error_hosts"]))),
        figures=figures,
        compared=compared,
    )


def _set_families(trials: list[Trial]) -> None:
    """Names that share no pattern, such as those of containers or racks, make one family."""
    spanning = {trial.hosts for trial in trials if len(trial.hosts) > 1}
    patterns = {hosts: re.sub(r"\d+(?=\D*$)", "#", hosts[0]) for hosts in spanning}
    sizes = Counter(patterns.values())
    for trial in trials:
        if trial.hosts in patterns and sizes[patterns[trial.hosts]] > _MIN_PEERS:
            trial.family = patterns[trial.hosts]


def _check_shape(trial: Trial) -> None:
    """Bandwidth rises with the size of a message and then stays level. It never falls by half."""
    if trial.tool != NCCL_TESTS or len(trial.compared) < _COMPARED_SIZES:
        return
    *_, before, largest = trial.compared
    peak = max(trial.compared.values())
    if int(largest) < _COLLAPSE_BYTES or trial.compared[largest] >= _COLLAPSE_SHARE * peak:
        return
    if trial.compared[before] < _SLOW_SHARE * peak:
        trial.verdict = SLOW
        trial.reasons.append(
            f"Bus bandwidth fell from {peak:,.3g} GB/s to {trial.compared[largest]:,.3g} as "
            f"messages grew to {int(largest) / 2**30:,.3g} GiB."
        )


def _compare(like: list[Trial]) -> None:
    by_subject: dict[object, list[Trial]] = defaultdict(list)
    for trial in like:
        by_subject[trial.subject].append(trial)
    # Each subject counts once, however often it was tested.
    typical: dict[str, list[float]] = defaultdict(list)
    for own in by_subject.values():
        for name, value in _medians(own).items():
            typical[name].append(value)
    norms = {n: statistics.median_high(v) for n, v in typical.items() if len(v) > _MIN_PEERS}
    spreads = {
        name: statistics.median(abs(value / norm - 1) for value in typical[name])
        * _MAD_TO_DEVIATION
        for name, norm in norms.items()
    }
    for own in by_subject.values():
        for at, trial in enumerate(own):
            if found := _ratio(trial, norms):
                trial.of_peers, name = found
                if trial.of_peers < min(_slow_share(name), 1 - min(_SPREADS * spreads[name], 0.5)):
                    _call_slow(
                        trial, name, norms, f"the median of {len(typical[name]):,} like tests"
                    )
            # With no dates, any other run of the same nodes is its history.
            past = (
                own[max(at - 20, 0) : at] if trial.time_us else own[:at][-10:] + own[at + 1 :][:10]
            )
            if len(past) >= (1 if trial.time_us else _MIN_PEERS):
                usual = _medians(past)
                if found := _ratio(trial, usual):
                    trial.of_history, name = found
                    if trial.of_history < _slow_share(name):
                        _call_slow(
                            trial, name, usual, f"the median of its {len(past):,} other runs"
                        )


def _medians(trials: list[Trial]) -> dict[str, float]:
    values: dict[str, list[float]] = defaultdict(list)
    for trial in trials:
        for name, value in trial.compared.items():
            values[name].append(value)
    return {name: statistics.median(own) for name, own in values.items()}


def _ratio(trial: Trial, norms: Mapping[str, float]) -> tuple[float, str] | None:
    """Of nccl-tests' largest sizes the middle one, and of a diagnostic's figures the worst."""
    ratios = [
        (value / norms[name], name) for name, value in trial.compared.items() if name in norms
    ]
    if not ratios or trial.tool != NCCL_TESTS:
        return min(ratios, default=None)
    largest = sorted(ratios[-_COMPARED_SIZES:])
    return largest[len(largest) // 2]


def _slow_share(measure: str) -> float:
    return _SLOW_COPY_SHARE if measure.endswith("GB/s") else _SLOW_SHARE


def _call_slow(trial: Trial, name: str, norms: Mapping[str, float], against: str) -> None:
    what = f"Bus GB/s at {int(name) / 2**20:,.0f} MiB" if trial.tool == NCCL_TESTS else name
    value, norm = trial.compared[name], norms[name]
    trial.verdict = SLOW
    trial.reasons.append(f"{what}: {value:,.4g}, {value / norm:.0%} of {against} ({norm:,.4g}).")


def check_rows(trials: list[Trial]) -> list[dict[str, Any]]:
    """Rows of CHECKS: one for each run."""
    runs: dict[str, list[Trial]] = defaultdict(list)
    for trial in trials:
        runs[trial.check_id].append(trial)
    rows = []
    for check_id, own in runs.items():
        worst = max(own, key=lambda trial: _GRAVITY.index(trial.verdict))
        sizes = sorted(worst.figures, key=int) if worst.tool == NCCL_TESTS else []
        row = {"check_id": check_id, "tool": worst.tool, "path": worst.path, "time": worst.time_us}
        for name in ("of_peers", "of_history"):
            row[name] = min(filter(None, (getattr(trial, name) for trial in own)), default=None)
        rows.append(
            row
            | {
                "test": ", ".join(dict.fromkeys(trial.test for trial in own)),
                "hosts": list(worst.hosts),
                "verdict": worst.verdict,
                "bus_gb_per_s": worst.figures[sizes[-1]] if sizes else None,
                "detail": " ".join(worst.reasons[:2]) or None,
            }
        )
    return rows
