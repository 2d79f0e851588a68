"""`slowdown`: steps became slower than they had been, and stayed so."""

from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from flopledger.analytics.findings import DIRECT, INDIRECT, Finding
from flopledger.analytics.stages.case import Case
from flopledger.core.durations import duration
from flopledger.core.frames import US_PER_HOUR, US_PER_S
from flopledger.core.results import STRAGGLER_KINDS

_SLOWER = 1.1
_AS_QUICK = 1.03
_MIN_ROWS = 8
_STANDARD_ERRORS = 5
_MAX_DEPTH = 8
# One that has passed is worth a finding only if it cost this much of the steps' time.
_WORTH_SAYING = 0.01
_MAX_FINDINGS = 3
_EXPLAINING = (*STRAGGLER_KINDS, "gpu_fault", "data_stall")


class _Stretch(NamedTuple):
    first: int
    end: int
    before: pl.DataFrame
    """The quickest level that the job had kept until then."""
    creeping_from: int
    """The row after the last level that was about as quick."""


def slowdowns(case: Case) -> list[Finding]:
    if sum(len(run.steps) for run in case.runs) < 2 * _MIN_ROWS:
        return []
    found: list[Finding] = []
    # A resized job steps at another pace.
    for _, own in groupby(enumerate(case.runs), lambda pair: pair[1].gpus):
        rows = pl.concat(
            run.steps.filter(pl.col("pace") == "normal", pl.col("free_us") > 0).select(
                *("step", "count", "start_us", "end_us", "free_us"),
                each_us=pl.col("free_us") / pl.col("count"),
                token_us=(pl.col("free_us") / pl.col("tokens")).cast(pl.Float64),
                attempt=at,
            )
            for at, run in own
        )
        found += filter(None, (_finding(case, rows, one) for one in _slow_stretches(rows)))
    return sorted(found, key=lambda finding: -(finding.cost_gpu_hours or 0))[:_MAX_FINDINGS]


def _slow_stretches(rows: pl.DataFrame) -> list[_Stretch]:
    if len(rows) < 2 * _MIN_ROWS:
        return []
    # A running median keeps an edge where it is, and drops single slow steps.
    times = rows["each_us"].log()
    smooth = times.rolling_median(5, min_samples=1, center=True).to_numpy()
    noise = float(np.median(np.abs(np.diff(times.to_numpy()))))
    cuts = [0, *_changes(smooth, max(noise, 1e-3), _MAX_DEPTH), len(rows)]
    stretches: list[_Stretch] = []
    quickest, quick_until = rows[: cuts[1]], cuts[1]
    for first, end in pairwise(cuts[1:]):
        level = rows[first:end]
        step_ratio, ratio = _ratios(level, quickest)
        if ratio >= _SLOWER:
            goes_on = bool(stretches) and stretches[-1].end == first
            own = stretches.pop() if goes_on else _Stretch(first, end, quickest, quick_until)
            stretches.append(own._replace(end=end))
        elif step_ratio < 1 or step_ratio >= _SLOWER:  # the latter has a larger batch
            quickest, quick_until = level, end
        elif ratio < _AS_QUICK:
            quick_until = end
    return stretches


def _changes(values: NDArray[np.float64], noise: float, depth: int) -> list[int]:
    """Cut where the means on the two sides differ most, and so on within each side."""
    if not depth or len(values) < 2 * _MIN_ROWS:
        return []
    sizes = np.arange(_MIN_ROWS, len(values) - _MIN_ROWS + 1)
    sums = (values - values.mean()).cumsum()[sizes - 1]
    scores = np.abs(sums) * np.sqrt(1 / sizes + 1 / (len(values) - sizes))
    if scores.max() < _STANDARD_ERRORS * noise:
        return []
    cut = int(sizes[scores.argmax()])
    left, right = (_changes(side, noise, depth - 1) for side in (values[:cut], values[cut:]))
    return [*left, cut, *(cut + at for at in right)]


def _ratios(level: pl.DataFrame, before: pl.DataFrame) -> tuple[float, float]:
    """Of step times, and of the same where a token's time has risen as much."""
    (step_us, token_us), (old_step_us, old_token_us) = (
        rows.select(pl.col("each_us", "token_us").median()).row(0) for rows in (level, before)
    )
    step_ratio = step_us / old_step_us
    has_tokens = token_us and old_token_us and np.isfinite([token_us, old_token_us]).all()
    return step_ratio, min(step_ratio, token_us / old_token_us) if has_tokens else step_ratio


def _finding(case: Case, rows: pl.DataFrame, stretch: _Stretch) -> Finding | None:
    slow = rows[stretch.first : stretch.end]
    step_ratio, ratio = _ratios(slow, stretch.before)
    # A cut can be a few rows off, most of all near an end.
    before_us = float(slow.select(pl.col("each_us").median()).item()) / step_ratio
    is_slow = (slow["each_us"] > before_us * ratio**0.5).arg_true()
    if ratio < _SLOWER or is_slow.is_empty():
        return None
    slow = slow[is_slow[0] : is_slow[-1] + 1 if stretch.end < len(rows) else None]
    first, last = slow.row(0, named=True), slow.row(-1, named=True)
    lost_us = float(slow["free_us"].sum()) * (1 - 1 / ratio)
    lasts = stretch.end == len(rows)
    if not lasts and lost_us < _WORTH_SAYING * float(rows["free_us"].sum()):
        return None
    attempt, gpus = case.attempts[first["attempt"]], case.working[first["attempt"]]
    onset = first["step"] - first["count"] + 1
    is_running = lasts and case.attempts[last["attempt"]].state == "RUNNING"
    finding = Finding(
        kind="slowdown",
        summary=f"Steps are {ratio - 1:.0%} slower since step {onset:,}."
        if lasts
        else f"Steps were {ratio - 1:.0%} slower from step {onset:,} to {last['step']:,}.",
        action=f"Find what changed at step {onset:,}: the code, the data, a host or a neighbour. "
        "NCCL Inspector files and DCGM samples would show a slow rank or a throttled GPU.",
        confidence=DIRECT if len(slow) >= 3 * _MIN_ROWS else INDIRECT,
        start_us=first["start_us"] if attempt.is_dated else None,
        end_us=last["end_us"] if attempt.is_dated else None,
        cost_gpu_hours=lost_us * gpus / US_PER_HOUR if gpus else None,
        slowdown=ratio,
        lost_gpu_hours_per_hour=gpus * (1 - 1 / ratio) if gpus and is_running else None,
        evidence=[
            f"The median step went from {duration(before_us / US_PER_S)} to "
            f"{duration(before_us * step_ratio / US_PER_S)}, over {slow['count'].sum():,} steps."
        ],
    )
    if stretch.creeping_from < stretch.first:
        finding.evidence.append(
            f"It came on gradually, from step {rows['step'][stretch.creeping_from]:,}."
        )
    if (earlier := rows["attempt"][stretch.first - 1]) != first["attempt"]:
        moved = sorted(set(attempt.hosts) - set(case.attempts[earlier].hosts))
        where = f", which brought in {', '.join(moved[:8])}" if moved else ""
        finding.evidence.append(f"It began with attempt {first['attempt'] + 1}{where}.")
    _defer_to_causes(finding, case.findings)
    return finding


def _defer_to_causes(slowdown: Finding, others: list[Finding]) -> None:
    """The same hours must not be priced twice."""
    if slowdown.start_us is None or slowdown.end_us is None:
        return
    for other in others:
        start_us, end_us = other.start_us or 0, other.end_us or 0
        shared_us = min(end_us, slowdown.end_us) - max(start_us, slowdown.start_us)
        explains = other.kind in _EXPLAINING or other.kind.endswith("_imbalance")
        if not (explains and shared_us > 0 and other.cost_gpu_hours and slowdown.cost_gpu_hours):
            continue
        explained = other.cost_gpu_hours * shared_us / (end_us - start_us)
        if explained > slowdown.cost_gpu_hours / 2:
            slowdown.action = other.action
        slowdown.cost_gpu_hours = max(slowdown.cost_gpu_hours - explained, 0)
        slowdown.evidence.append(f"What the {other.kind} finding explains is priced there.")
