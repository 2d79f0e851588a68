"""Which price holds for a job's GPUs, at each time."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import polars as pl

from flopledger.core.frames import with_epoch_us
from flopledger.core.gpus import gpu_name_covers

NEVER_US = 2**62
_CURRENCY_CODES = {"$": "USD", "€": "EUR", "£": "GBP"}

Row = dict[str, Any]


class Pool(NamedTuple):
    """The GPUs that a row speaks of, or that a job holds. Blank is any, or not known."""

    provider: str
    cluster: str
    gpu_model: str


class Rate(NamedTuple):
    start_us: int
    end_us: int
    price: float
    pool: str


@dataclass(frozen=True)
class Tariff:
    rates: tuple[Rate, ...] = ()
    """In order, with no overlap. Time between them has no price."""
    contracted: tuple[Rate, ...] = ()
    """Every contract that could hold the job, the closest fit first."""
    provider: str | None = None
    """The one that the rows name, for a job that names none."""

    def pool_during(self, start_us: int | None, end_us: int | None) -> str | None:
        if start_us is None or end_us is None:
            return None
        holding = (r for r in self.contracted if r.start_us <= end_us and start_us < r.end_us)
        return next((rate.pool for rate in holding), None)


class PriceList:
    def __init__(self, contracts: pl.DataFrame) -> None:
        self._rows: dict[Pool, list[Row]] = defaultdict(list)
        dated = with_epoch_us(contracts).with_columns(
            pl.col("start_us").fill_null(-NEVER_US), pl.col("end_us").fill_null(NEVER_US)
        )
        for row in dated.sort("start_us", "end_us", "price", "provider").iter_rows(named=True):
            self._rows[Pool(*(row[part].lower() for part in Pool._fields))].append(row)
        self._tariffs: dict[Pool, Tariff] = {}
        codes = contracts["currency"].drop_nulls().replace(_CURRENCY_CODES)
        self.currencies: list[str] = sorted(set(codes))
        self.digest = hashlib.sha256(repr(sorted(map(repr, dated.rows()))).encode()).hexdigest()

    def __bool__(self) -> bool:
        return bool(self._rows)

    def tariff(self, provider: str | None, cluster: str | None, gpu_model: str | None) -> Tariff:
        held = Pool(*((part or "").lower() for part in (provider, cluster, gpu_model)))
        if held not in self._tariffs:
            self._tariffs[held] = self._tariff(self._pools_of(held))
        return self._tariffs[held]

    def _pools_of(self, held: Pool) -> list[Pool]:
        """Closest fit first. What a job leaves unsaid matches only where there is no choice."""
        pools = [pool for pool in self._rows if _agrees(pool, held)]
        for part in ("cluster", "provider", "gpu_model"):
            if getattr(held, part):
                continue
            own = [pool for pool in pools if held.cluster and pool.cluster] or pools
            named = {getattr(pool, part) for pool in own}
            sole = named.pop() if len(named) == 1 else ""
            pools = [pool for pool in pools if getattr(pool, part) in ("", sole)]
        return sorted(pools, key=_fit, reverse=True)

    def _tariff(self, pools: list[Pool]) -> Tariff:
        rows = [row for pool in pools for row in self._rows[pool]]
        edges = sorted({row[edge] for row in rows for edge in ("start_us", "end_us")})
        rates: list[Rate] = []
        for start_us, end_us in pairwise(edges):
            for pool in pools:
                active = [r for r in self._rows[pool] if r["start_us"] <= start_us < r["end_us"]]
                if active:
                    rates.append(Rate(start_us, end_us, _price(active), active[0]["pool"]))
                    break
        return Tariff(
            tuple(_joined(rates)),
            tuple(
                Rate(r["start_us"], r["end_us"], r["price"], r["pool"]) for r in rows if r["gpus"]
            ),
            next((row["provider"] for row in rows if row["provider"]), None),
        )


def _agrees(pool: Pool, held: Pool) -> bool:
    names = ((pool.provider, held.provider), (pool.cluster, held.cluster))
    if any(stated and known and stated != known for stated, known in names):
        return False
    return not (pool.gpu_model and held.gpu_model) or gpu_name_covers(
        pool.gpu_model, held.gpu_model
    )


def _fit(pool: Pool) -> tuple[bool, bool, int, Pool]:
    return bool(pool.cluster), bool(pool.provider), len(pool.gpu_model.split()), pool


def _price(active: list[Row]) -> float:
    """Contracts add up, at their mean price. A bare price holds until a later one begins."""
    if contracts := [row for row in active if row["gpus"]]:
        paid = sum(row["price"] * row["gpus"] for row in contracts)
        return float(paid / sum(row["gpus"] for row in contracts))
    return float(active[-1]["price"])


def _joined(rates: Iterable[Rate]) -> list[Rate]:
    joined: list[Rate] = []
    for rate in rates:
        if joined and joined[-1][1:] == (rate.start_us, rate.price, rate.pool):
            joined[-1] = joined[-1]._replace(end_us=rate.end_us)
        else:
            joined.append(rate)
    return joined
