"""All that the analysis needs of a stretch of samples. How they were cut up does not show."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from flopledger.analytics.series import runs
from flopledger.analytics.series.terms import WINDOW_US, Terms

CHARTED = ("util", "tensor_active", "power_w", "sm_clock_mhz", "gpu_temp_c")
COLUMNS = (*CHARTED, "engine_active", "sm_active", "activity_blank", "is_shared")
MIN_SAMPLES = 3
_UNUSED_SHARE = 0.01
_TENSOR_ACTIVITY = 0.01
_MARGIN = 0.1

_TIME_US, _TENSOR, _CLOCK = pl.col("time_us"), pl.col("tensor_active"), pl.col("sm_clock_mhz")
_USE = pl.max_horizontal("util", "engine_active", "sm_active", "tensor_active")
# Fields are read at different moments, so only whole windows can contradict each other.
CONTRADICTIONS = {
    "the compute engine reads 0 while utilisation is high": (pl.col("util").mean() > 0.5)
    & (pl.min_horizontal(pl.col("engine_active").max(), pl.col("sm_active").max()) == 0),
    "utilisation reads 0 while the tensor cores are busy": (pl.col("util").max() == 0)
    & (_TENSOR.mean() > _MARGIN),
    "the tensor cores read busier than the SMs that hold them": (
        _TENSOR.mean()
        > pl.min_horizontal(pl.col("engine_active").mean(), pl.col("sm_active").mean()) + _MARGIN
    ),
}
_SUMS = {
    "read": _TENSOR.is_not_null(),
    "asked": _TENSOR.is_not_null() | pl.col("activity_blank"),
    "tensor": _TENSOR,
    "tensor_mhz": _TENSOR * _CLOCK,
    "unclocked": pl.when(_CLOCK.is_null()).then(_TENSOR),
    "clocks": _CLOCK.is_not_null(),
    "mhz": _CLOCK,
}


@dataclass(frozen=True)
class Summary:
    """An `id` stands for a GPU. Only `gpus`, `use` and `slots` go beyond the dated attempts."""

    gpus: pl.DataFrame
    """`id`, `gpu`, `first_us` and `last_us`; in the attempts, `from_us`, `to_us`, `is_shared`."""
    sampled: dict[int, pl.Series]
    """By attempt, the ids."""
    use: pl.DataFrame
    power: pl.DataFrame
    """Both are runs."""
    doubts: pl.DataFrame
    """`id`, `what` contradicts, and the longest `span_us` of a window in which it does."""
    sums: pl.DataFrame
    """By `id`, of the samples during steps. With no steps, of all, by their `side` of
    `active_us`: -1 before it, 0 within, and 1 after."""
    active_us: tuple[int, int] | None
    """The first tensor activity and the last."""
    read_us: frozenset[int]
    """The first few times of the tensor readings in `sums`."""
    slots: pl.DataFrame
    """By `attempt` and `slot_us`, each charted metric over the GPUs."""
    slot_us: int


def summarise(samples: pl.DataFrame, terms: Terms) -> Summary | None:
    """`samples` has `gpu`, `time_us` and COLUMNS, in whole windows."""
    if samples.is_empty():
        return None
    first_us, last_us = samples.select(_TIME_US.min(), end=_TIME_US.max()).row(0)
    spans = {
        number: _TIME_US.is_between(start_us, end_us)
        for number, (start_us, end_us) in (terms.attempts or {}).items()
        if start_us <= last_us and end_us >= first_us
    }
    attempt = pl.coalesce(*(pl.when(span).then(number) for number, span in spans.items()), 0)
    samples = samples.with_columns(id=pl.col("gpu").hash(), attempt=attempt)
    is_inside = (pl.col("attempt") > 0) | (terms.attempts is None)
    inside = samples.filter(is_inside)
    counted = inside if terms.steps_us is None else _during(inside, terms)
    active_us = counted.filter(_TENSOR > _TENSOR_ACTIVITY).select(
        _TIME_US.min(), end=_TIME_US.max()
    )
    active = active_us.row(0) if terms.steps_us is None and active_us.item(0, 0) else None
    state = pl.when(_USE > _UNUSED_SHARE).then(runs.BUSY).when(_USE.is_not_null()).then(runs.UNUSED)
    use = samples.lazy().filter(_USE.is_not_null() | pl.col("activity_blank"))
    power = inside.lazy().filter(pl.col("power_w").is_not_null())
    inside_us = pl.when(is_inside).then(_TIME_US)
    gpus = (
        samples.with_columns(inside_us=inside_us, is_shared=pl.col("is_shared") & is_inside)
        .group_by("id")
        .agg(
            pl.col("gpu").first(),
            first_us=_TIME_US.min(),
            last_us=_TIME_US.max(),
            from_us=pl.col("inside_us").min(),
            to_us=pl.col("inside_us").max(),
            is_shared=pl.col("is_shared").any(),
        )
    )
    read_us = counted["time_us"].filter(counted["tensor_active"].is_not_null())
    return Summary(
        gpus=gpus,
        sampled={
            n: samples.select(pl.col("id").filter(s).unique())["id"] for n, s in spans.items()
        },
        use=runs.joined(runs.as_runs(use, state.otherwise(runs.BLANK), pl.lit(0))).collect(),
        power=runs.joined(runs.as_runs(power, pl.lit(runs.BUSY), pl.col("power_w"))).collect(),
        doubts=_doubts(inside),
        sums=_summed(counted.select("id", "time_us", **_SUMS), active),
        active_us=active,
        read_us=frozenset(read_us.unique().bottom_k(MIN_SAMPLES)),
        slots=_slots(samples, terms.slot_us),
        slot_us=terms.slot_us,
    )


def merged(parts: Sequence[Summary | None]) -> Summary | None:
    if len(known := [part for part in parts if part]) < 2:
        return next(iter(known), None)
    active = [at_us for part in known for at_us in part.active_us or ()]
    active_us = (min(active), max(active)) if active else None
    sampled = defaultdict(list)
    for number, ids in (item for part in known for item in part.sampled.items()):
        sampled[number].append(ids)
    doubts = pl.concat(part.doubts for part in known)
    return Summary(
        gpus=pl.concat(part.gpus for part in known)
        .group_by("id")
        .agg(
            pl.col("gpu").first(),
            pl.col("first_us").min(),
            pl.col("last_us").max(),
            pl.col("from_us").min(),
            pl.col("to_us").max(),
            pl.col("is_shared").any(),
        ),
        sampled={n: pl.concat(ids).unique() if ids[1:] else ids[0] for n, ids in sampled.items()},
        use=runs.joined(pl.concat(part.use for part in known).lazy()).collect(),
        power=runs.joined(pl.concat(part.power for part in known).lazy()).collect(),
        doubts=doubts.group_by("id", "what").max(),
        sums=_summed(pl.concat(part.sums for part in known), active_us),
        active_us=active_us,
        read_us=frozenset(sorted(at for part in known for at in part.read_us)[:MIN_SAMPLES]),
        slots=pl.concat((part.slots for part in known), rechunk=True),
        slot_us=known[0].slot_us,
    )


def _during(samples: pl.DataFrame, terms: Terms) -> pl.DataFrame:
    """The spans do not touch, so a time is inside one when an odd number of edges precede it."""
    edges_us = pl.Series([edge for span in terms.steps_us or () for edge in span], dtype=pl.Int64)
    return samples.filter(edges_us.search_sorted(samples["time_us"], "right") % 2 == 1)


def _summed(rows: pl.DataFrame, active_us: tuple[int, int] | None) -> pl.DataFrame:
    """No row lies across an edge of `active_us`, so any time of its own tells its side."""
    first_us, last_us = active_us or (0, 2**62)
    side = (last_us < _TIME_US).cast(pl.Int8) - (first_us > _TIME_US).cast(pl.Int8)
    sums = pl.col(list(_SUMS)).cast(pl.Float64).sum()
    return rows.group_by("id", side=side).agg(_TIME_US.min(), sums)


def _doubts(samples: pl.DataFrame) -> pl.DataFrame:
    return (
        samples.group_by("id", window=_TIME_US // WINDOW_US)
        .agg(pl.len(), span_us=_TIME_US.max() - _TIME_US.min(), **CONTRADICTIONS)
        .filter(pl.col("len") >= MIN_SAMPLES, pl.any_horizontal(list(CONTRADICTIONS)))
        .unpivot(list(CONTRADICTIONS), index=["id", "span_us"], variable_name="what")
        .filter("value")
        .group_by("id", "what")
        .agg(pl.col("span_us").max())
    )


def _slots(samples: pl.DataFrame, slot_us: int) -> pl.DataFrame:
    own = pl.col(CHARTED)
    return (
        samples.group_by("id", "attempt", slot_us=_TIME_US // slot_us * slot_us)
        .agg(own.mean(), _TIME_US.max())
        .group_by("attempt", "slot_us")
        .agg(
            _TIME_US.max(),
            own.count().name.prefix("gpus "),
            own.min().name.prefix("low "),
            own.sum().name.prefix("sum "),
            own.max().name.prefix("high "),
        )
    )
