"""Where pods have been. There is a row for each GPU and day, and a pass asks about few of them."""

from collections.abc import Iterable, Sequence
from operator import attrgetter

import polars as pl

from flopledger.core.host_columns import short_hosts
from flopledger.core.place_facts import PLACE_FACTS
from flopledger.core.place_rows import FOREVER_US, SLACK_US, Row, row_columns

_TIMES = ("start_us", "end_us")
_IDENTITY = ("kind", "name", "host", "start_us", "cluster", "pod", "gpu")
_identity_of = attrgetter(*_IDENTITY)
_STAY = [field for field in Row._fields if field not in _TIMES]
# Each text is then held once.
_CODED = pl.Categorical(pl.Categories.random())


class PastPods:
    """They stay columns until their name is asked for."""

    def __init__(self, rows: pl.DataFrame | None = None) -> None:
        self._rows = _coded(PLACE_FACTS.empty()) if rows is None else rows
        keys = self._rows["key"].rle().struct.unnest()
        self._numbers = {key: number for number, key in enumerate(keys["value"])}
        self._lengths, self._ends = keys["len"], keys["len"].cum_sum()
        self._asked: dict[str, list[Row]] = {}
        self._marks: dict[str, frozenset[int]] = {}

    def __len__(self) -> int:
        return len(self._numbers)

    def __contains__(self, key: str) -> bool:
        return key in self._numbers

    def extended(self, parts: Iterable[pl.DataFrame]) -> "PastPods":
        """`parts` are rows of PLACE_FACTS, as they now stand. Each holds whole stays."""
        new = [_joined(_coded(part)) for part in parts if len(part)]
        if not new:
            return self
        begun = pl.concat(part.select(_IDENTITY) for part in new)
        is_open = pl.col("end_us") == FOREVER_US
        still_open = self._rows.filter(is_open).join(
            begun, on=_IDENTITY, how="anti", nulls_equal=True, maintain_order="left"
        )
        rows = _joined(pl.concat([self._rows.filter(~is_open), still_open, *new]))
        return PastPods(rows.sort(pl.col("key").to_physical(), "start_us", maintain_order=True))

    def before(self, key: str, newer: Sequence[Row]) -> Sequence[Row]:
        """All the rows of a short name, by their start. A `newer` one can give a stay its end."""
        if key not in self:
            return newer
        begun = {_identity_of(row) for row in newer}
        kept = (r for r in self._of(key) if r.end_us != FOREVER_US or _identity_of(r) not in begun)
        return sorted([*kept, *newer], key=attrgetter("start_us"))

    def marks(self, key: str) -> frozenset[int]:
        if key in self and key not in self._marks:
            self._marks[key] = frozenset(map(Row.mark, self._of(key)))
        return self._marks.get(key, frozenset())

    def _of(self, key: str) -> list[Row]:
        if key not in self._asked:
            number = self._numbers[key]
            length = self._lengths[number]
            own = self._rows.slice(self._ends[number] - length, length).drop("key")
            self._asked[key] = list(map(Row._make, own.iter_rows()))
        return self._asked[key]


def _coded(facts: pl.DataFrame) -> pl.DataFrame:
    rows = row_columns(facts).with_columns(key=short_hosts(pl.col("name")))
    return rows.cast({pl.String: _CODED})


def _joined(rows: pl.DataFrame) -> pl.DataFrame:
    """The days on which telemetry showed a pod on a GPU become one stay."""
    is_shown = pl.col("gpu").is_not_null() & (pl.col("end_us") != FOREVER_US)
    start_us, end_us = map(pl.col, _TIMES)
    shown = (
        rows.filter(is_shown).with_columns(stay=pl.struct(_STAY).hash()).sort("stay", "start_us")
    )
    is_new = (start_us > end_us.cum_max().shift().over("stay") + SLACK_US).fill_null(True)
    stays = shown.with_columns(is_new=is_new).with_columns(
        end_us.max().over(pl.col("is_new").cum_sum())
    )
    told = rows.filter(~is_shown).unique(keep="last", maintain_order=True)
    return pl.concat([told, stays.filter("is_new").select(rows.columns)])
