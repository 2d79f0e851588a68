"""Judge each step: was it warming up or hung, and was its progress kept?"""

from collections import defaultdict
from collections.abc import Sequence

import polars as pl

from flopledger.analytics.assembly.model import OPEN_STATES, Attempt
from flopledger.analytics.ledger.background import blocking_phases
from flopledger.analytics.spans import overlap_us
from flopledger.core.frames import US_PER_S
from flopledger.core.results import Entry

# A step is hung when its excess passes all three: a floor, some usual steps, and a share of the
# steps that its row stands for.
HUNG_FLOOR_US = 10 * US_PER_S
HUNG_USUAL_STEPS = 2
HUNG_SHARE = 0.25
# The usual step is a median of its neighbours, so that a batch-size ramp is not taken for hangs.
_NEIGHBOURS = 21
_WARM_UP_ROWS = 10
_WARM_UP_MARGIN = 1.05


def judge_steps(attempts: Sequence[Attempt]) -> list[pl.DataFrame]:
    """Each attempt's step rows, with:

    - `free_us`: the row's time outside every phase
    - `pace` and `excess_us`: whether it was slow for a reason of its own, and by how much
    - `run_us`: the time that MFU divides by
    - `kept`: how many of its steps were kept, and `redone`: how many a later resume threw away
    """
    timed = [_with_phases(attempt) for attempt in attempts]
    # A resized job steps at another pace.
    by_size: dict[int | None, list[pl.Series]] = defaultdict(list)
    for attempt, frame in zip(attempts, timed, strict=True):
        by_size[attempt.allocated_gpus].append(frame["free_us"] / frame["count"])
    usual_us = {gpus: pl.concat(each).quantile(0.5, "lower") for gpus, each in by_size.items()}
    return [
        _with_fate(_with_pace(frame, usual_us[attempts[at].allocated_gpus]), attempts, at)
        for at, frame in enumerate(timed)
    ]


def _with_phases(attempt: Attempt) -> pl.DataFrame:
    if attempt.duration_us is None or attempt.steps.is_empty():
        nothing = pl.lit(None, pl.Int64)
        return attempt.steps.with_columns(free_us=nothing, waited_us=nothing)
    steps = attempt.steps.with_columns(
        pl.col("start_us", "end_us").clip(attempt.start_us, attempt.end_us)
    )
    phases = blocking_phases(attempt)
    every = [(p.start_us, p.end_us) for p in phases]
    outside_steps = [(p.start_us, p.end_us) for p in phases if p.entry != Entry.DATA_WAIT]
    paused_us = overlap_us(steps, every)
    return steps.with_columns(
        free_us=pl.col("end_us") - pl.col("start_us") - paused_us,
        waited_us=paused_us - overlap_us(steps, outside_steps),
    )


def _with_pace(steps: pl.DataFrame, job_usual_us: float | None) -> pl.DataFrame:
    count, free_us = pl.col("count"), pl.col("free_us")
    each_us = free_us / count
    usual_us = pl.lit(job_usual_us, pl.Float64)
    if len(steps) > 2:
        rolling_us = each_us.rolling_quantile(0.5, "lower", _NEIGHBOURS, min_samples=1, center=True)
        usual_us = _once(steps, rolling_us)
        # A ramp does not come back down, so a crawl between two faster stretches is no new pace.
        around_us = pl.max_horizontal(usual_us.cum_min(), usual_us.cum_min(reverse=True))
        is_crawl = usual_us > (1 + HUNG_USUAL_STEPS) * around_us
        usual_us = pl.when(is_crawl).then(around_us).otherwise(usual_us)
        # The opening rows have too few neighbours behind them to outvote a long warm-up.
        opening_us = each_us.head(3 * _WARM_UP_ROWS).quantile(0.5, "lower")
        usual_us = pl.when(pl.row_index() < _WARM_UP_ROWS).then(opening_us).otherwise(usual_us)
    steps = steps.with_columns(usual_us=usual_us)
    usual_us = pl.col("usual_us")
    # A torn step number can claim more steps than 64 bits of microseconds would hold.
    excess_us = (free_us - usual_us * count).clip(-(2**62)).round().cast(pl.Int64)
    slow_from_the_start = (each_us > _WARM_UP_MARGIN * usual_us).cast(pl.Int8).cum_min() == 1
    is_warm_up = _once(steps, slow_from_the_start & (pl.row_index() < _WARM_UP_ROWS))
    is_hung = excess_us > pl.max_horizontal(
        HUNG_FLOOR_US, HUNG_USUAL_STEPS * usual_us, HUNG_SHARE * usual_us * count
    )
    # Where the trainer's timer says that the step itself was quick, the rest was no step at all.
    untimed_us = free_us - pl.col("reported_s") * US_PER_S
    is_hung |= (count == 1) & (
        pl.min_horizontal(excess_us, (untimed_us - untimed_us.median()).fill_null(0))
        > HUNG_FLOOR_US
    )
    is_hung = _once(steps, is_hung)
    # Sparse rows that are each a little slow, one after another, are a slowdown and no hang.
    is_mild = is_hung & (each_us < (1 + HUNG_USUAL_STEPS) * usual_us)
    is_slowdown = (is_mild & (is_mild.shift(1) | is_mild.shift(-1))).fill_null(False)
    is_hung = _once(steps, is_hung & ~is_slowdown)
    steps = steps.with_columns(
        pace=pl.when(is_warm_up)
        .then(pl.lit("warm_up"))
        .when(is_hung)
        .then(pl.lit("hung"))
        .when(free_us.is_not_null())
        .then(pl.lit("normal")),
        excess_us=pl.when(is_warm_up | is_hung).then(excess_us).otherwise(0),
        step_s=pl.coalesce("reported_s", (free_us + pl.col("waited_us")) / count / US_PER_S),
    )
    run_us = free_us - pl.col("excess_us") + pl.col("waited_us")
    # Steps that a phase overlaps were not blocked by it, and did not take less time for it.
    unblocked_us = pl.min_horizontal(pl.col("end_us") - pl.col("start_us"), usual_us * count)
    return steps.with_columns(
        run_us=pl.when(run_us < unblocked_us / 2).then(unblocked_us).otherwise(run_us)
    )


def _once(steps: pl.DataFrame, column: pl.Expr) -> pl.Expr:
    """Polars would work out an expression again wherever it is used."""
    return pl.lit(steps.select(column).to_series())


def _with_fate(steps: pl.DataFrame, attempts: Sequence[Attempt], at: int) -> pl.DataFrame:
    attempt = attempts[at]
    last_step = attempt.last_step or 0
    # Resuming at step N proves a checkpoint at N - 1, and that nothing after it was kept.
    # One allocation can hold differently named runs in turn, which resume nothing of each other.
    run = attempt.sdk and attempt.sdk.launch.run
    later = (a for a in attempts[at + 1 :] if not (run and a.sdk and a.sdk.launch.run != run))
    resumes = [one.first_step for one in later if one.first_step is not None]
    resumed_from = min(resumes) - 1 if resumes else last_step
    kept_to = resumed_from
    was_cut_off = attempt.state in OPEN_STATES and not attempt.has_ended and at + 1 < len(attempts)
    if not resumes and (attempt.has_failed or was_cut_off):
        kept_to = max([(attempt.first_step or 0) - 1, *attempt.saved_steps])
    if (diverged_at := first_lasting_nan(steps)) is not None:
        kept_to = min(kept_to, diverged_at - 1)

    def up_to(step: int) -> pl.Expr:
        return (step - pl.col("step") + pl.col("count")).clip(0, pl.col("count"))

    return steps.with_columns(kept=up_to(kept_to), redone=pl.col("count") - up_to(resumed_from))


def first_lasting_nan(steps: pl.DataFrame) -> int | None:
    """The step from which the loss never again was a number."""
    losses = steps.select("step", "loss").drop_nulls()
    if losses.is_empty() or losses["loss"].is_finite()[-1]:
        return None
    good = losses.filter(pl.col("loss").is_finite())["step"]
    return int(losses.filter(pl.col("step") > (good[-1] if len(good) else -1))["step"][0])
