"""Put dated prices on results. Time that none covers keeps the flat price that it came with."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from flopledger.analytics.cost.prices import NEVER_US, PriceList, Rate, Tariff
from flopledger.core.frames import INT, REAL, S_PER_HOUR, TEXT, TIME, Frames
from flopledger.core.results import JOBS, LEDGER, LEDGER_PERIODS

FLAT = "--price"
_HELD = ("provider", "cluster", "gpu_model")
_ENTRY = ("job_id", "attempt", "entry", "charged_to")
_RATES = {"tariff": INT, "from_us": INT, "to_us": INT, "price": REAL, "source": TEXT}
_START_US, _END_US = pl.col("start").cast(INT), pl.col("end").cast(INT)


def billed(results: Frames, prices: PriceList) -> Frames:
    jobs = results[JOBS]
    if not prices or jobs.is_empty():
        source = pl.when(pl.col("cost").is_not_null()).then(pl.lit(FLAT))
        return {**results, JOBS: jobs.with_columns(price_source=source)}
    classes = jobs.select(_HELD).unique().with_row_index("tariff").cast({"tariff": INT})
    tariffs = [prices.tariff(*held) for held in classes.select(_HELD).iter_rows()]
    jobs = jobs.join(classes, on=_HELD, nulls_equal=True, maintain_order="left")
    periods = _priced(results[LEDGER_PERIODS].join(jobs["job_id", "tariff"], on="job_id"), tariffs)
    whole = pl.when(pl.col("cost").null_count() == 0).then(pl.col("cost").sum())
    ledger = results[LEDGER].drop("cost")
    by_entry = periods.group_by(_ENTRY).agg(cost=whole)
    sources = pl.col("source").fill_null("no price").unique().sort().str.join("; ")
    by_job = periods.group_by("job_id").agg(cost=whole, price_source=sources)
    spans = jobs.select("tariff", _START_US, _END_US).iter_rows()
    pools = [tariffs[at].pool_during(start_us, end_us) for at, start_us, end_us in spans]
    providers = pl.Series([tariff.provider for tariff in tariffs], dtype=TEXT)
    jobs = (
        jobs.drop("cost", "price_source")
        .with_columns(
            pool=pl.Series(pools, dtype=TEXT),
            provider=pl.coalesce("provider", providers.gather(jobs["tariff"])),
        )
        .join(by_job, on="job_id", how="left", maintain_order="left")
    )
    if len(prices.currencies) > 1:
        note = f"Prices are in {' and '.join(prices.currencies)}: do not add their costs."
        jobs = jobs.with_columns(pl.col("notes").list.concat(pl.lit([note])))
    return {
        **results,
        JOBS: JOBS.conform(jobs),
        LEDGER: LEDGER.conform(
            ledger.join(by_entry, on=_ENTRY, how="left", nulls_equal=True, maintain_order="left")
        ),
        LEDGER_PERIODS: LEDGER_PERIODS.conform(periods),
    }


def unbilled(results: Frames, labels: pl.DataFrame) -> Frames:
    """Stored results as they were before `billed`, under each job's labels and `price` of today."""

    def at_flat_price(frame: pl.DataFrame, gpu_hours: pl.Expr) -> pl.DataFrame:
        priced = frame.join(labels["job_id", "price"], on="job_id", maintain_order="left")
        return priced.with_columns(cost=gpu_hours * pl.col("price")).drop("price")

    jobs = results[JOBS].update(labels.drop("price"), on="job_id", include_nulls=True)
    jobs = jobs.with_columns(
        pl.col("notes").list.filter(~pl.element().str.starts_with("Prices are in ")),
        pool=pl.lit(None, TEXT),
    )
    hours = pl.col("gpu_seconds") / S_PER_HOUR
    ledgers = {table: at_flat_price(results[table], hours) for table in (LEDGER, LEDGER_PERIODS)}
    return {**results, **ledgers, JOBS: at_flat_price(jobs, pl.col("gpu_hours"))}


def _priced(periods: pl.DataFrame, tariffs: list[Tariff]) -> pl.DataFrame:
    """A period is cut where the price changes, so that each hour's cost is exact."""
    rates = pl.DataFrame(
        [(at, *rate) for at, tariff in enumerate(tariffs) for rate in _all_time(tariff.rates)],
        _RATES,
        orient="row",
    )
    first_us, last_us = pl.max_horizontal(_START_US, "from_us"), pl.min_horizontal(_END_US, "to_us")
    share = (last_us - first_us) / (_END_US - _START_US)
    dated = (
        periods.filter(pl.col("start").is_not_null())
        .join(rates, on="tariff", maintain_order="left_right")
        .filter((last_us > first_us) | _START_US.is_between("from_us", "to_us", closed="left"))
        .with_columns(
            pl.col("gpu_seconds", "cost") * share.fill_nan(1),
            start=first_us.cast(TIME),
            end=last_us.cast(TIME),
        )
    )
    # With no date, only a price that never changed can be the right one.
    sole = rates.drop_nulls("price").filter(pl.col("price").n_unique().over("tariff") == 1)
    undated = periods.filter(pl.col("start").is_null()).join(
        sole.unique("tariff", keep="first"), on="tariff", how="left"
    )
    return pl.concat([dated, undated]).with_columns(
        cost=pl.coalesce(pl.col("gpu_seconds") / S_PER_HOUR * pl.col("price"), "cost"),
        source=pl.coalesce("source", pl.when(pl.col("cost").is_not_null()).then(pl.lit(FLAT))),
    )


def _all_time(rates: tuple[Rate, ...]) -> Iterator[tuple[Any, ...]]:
    """The rates, and the gaps around them."""
    reached_us = -NEVER_US
    for rate in rates:
        if reached_us < rate.start_us:
            yield reached_us, rate.start_us, None, None
        yield rate
        reached_us = rate.end_us
    if reached_us < NEVER_US:
        yield reached_us, NEVER_US, None, None
