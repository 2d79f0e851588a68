"""Group and sort millions of rows by whole numbers.

Polars takes 50 to 500 ns a row for a key of several columns, and a fresh pass for each question.
Here the columns become one number, once, and each reduction then takes about 5 ns a row.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

_Array = NDArray[Any]
_KEY_LIMIT = 2**63
# Up to this many possible keys for each row, marking them in a table is quicker than sorting.
_TABLE_SPARSENESS = 2


class Coded(NamedTuple):
    names: pl.Series
    """Sorted, without null."""
    codes: _Array
    """For each row, the place of its name."""


def coded(texts: pl.Series) -> Coded:
    """`texts` hold no null."""
    opens = texts.ne_missing(texts.shift(1))
    if opens.sum() < len(texts) / 4:
        # Sorted rows repeat their neighbours, which is quicker to see than to look up.
        names, codes = coded(texts.filter(opens))
        return Coded(names, np.repeat(codes, np.diff(opens.arg_true(), append=len(texts))))
    met = texts.cast(pl.Categorical(pl.Categories.random())).to_physical().to_numpy()
    seen = Buckets(met)
    names = texts.gather(seen.firsts)
    return Coded(names.sort(), (names.rank("ordinal") - 1).cast(pl.Int64).to_numpy()[seen.of])


def order_by(*columns: _Array) -> _Array:
    """A stable order of the rows."""
    return _order(*_packed(columns))


class Buckets:
    """Rows that are equal in all the columns. Buckets are numbered in the columns' order."""

    def __init__(self, *columns: _Array) -> None:
        keys, span = _packed(columns)
        self.of: _Array
        if span <= _TABLE_SPARSENESS * len(keys):
            is_used = np.zeros(span, bool)
            is_used[keys] = True
            self._count = int(is_used.sum())
            self.of = keys if self._count == span else (np.cumsum(is_used) - 1)[keys]
            return
        if _rises(keys):
            opens = changes(keys)
            self.firsts, self.of = np.flatnonzero(opens), np.cumsum(opens) - 1
            self._count = len(self.firsts)
            return
        order = _order(keys, span)
        opens = changes(keys[order])
        self._count, self.firsts = int(opens.sum()), order[opens]
        keys[order] = np.cumsum(opens) - 1
        self.of = keys

    def __len__(self) -> int:
        return self._count

    @cached_property
    def firsts(self) -> _Array:
        """The first row of each."""
        return self.lowest(np.arange(len(self.of)))

    @cached_property
    def sizes(self) -> _Array:
        return np.bincount(self.of, minlength=len(self))

    def highest(self, values: _Array) -> _Array:
        return self._reduced(np.maximum, values, _limits(values.dtype)[0])

    def lowest(self, values: _Array) -> _Array:
        return self._reduced(np.minimum, values, _limits(values.dtype)[1])

    def total(self, values: _Array) -> _Array:
        return self._reduced(np.add, values.astype(np.result_type(values, np.int64), copy=False), 0)

    def distinct(self, values: _Array, where: _Array | None = None) -> _Array:
        of, values = (self.of, values) if where is None else (self.of[where], values[where])
        return np.bincount(of[Buckets(of, values).firsts], minlength=len(self))

    def _reduced(self, how: np.ufunc, values: _Array, start: object) -> _Array:
        reduced = np.full(len(self), start, values.dtype)
        how.at(reduced, self.of, values)
        return reduced


def changes(*columns: _Array) -> _Array:
    """True for the first row, and for each that differs from the one before."""
    differs = np.zeros(len(columns[0]), bool)
    differs[:1] = True
    for column in columns:
        differs[1:] |= column[1:] != column[:-1]
    return differs


def _limits(dtype: np.dtype[Any]) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def _rises(keys: _Array) -> bool:
    """The store gives rows in the order of its key."""
    return bool(np.all(keys[:-1] <= keys[1:]))


def _packed(columns: tuple[_Array, ...]) -> tuple[_Array, int]:
    """Keys from 0 that are ordered as the rows are, and a number above them all."""
    keys, span = np.zeros(len(columns[0]), np.int64), 1
    for column in columns if len(keys) else ():
        least = int(column.min())
        width = int(column.max()) - least + 1
        if span * width >= _KEY_LIMIT:
            keys, span = _dense(keys)
        if span * width >= _KEY_LIMIT:
            (column, width), least = _dense(column), 0
        if width == 1:
            continue
        if span == 1:
            keys = column.astype(np.int64)
        else:
            keys *= width
            keys += column
        if least:
            keys -= least
        span *= width
    return keys, span


def _dense(values: _Array) -> tuple[_Array, int]:
    distinct, places = np.unique(values, return_inverse=True)
    return places, len(distinct)


def _order(keys: _Array, span: int) -> _Array:
    if span <= 2**16:
        # NumPy sorts these by radix.
        return np.argsort(keys.astype(np.uint8 if span <= 2**8 else np.uint16), kind="stable")
    bits = len(keys).bit_length()
    if span << bits >= _KEY_LIMIT:
        return np.argsort(keys, kind="stable")
    # Sorting values is several times as quick as sorting their places.
    order = keys << bits
    order |= np.arange(len(keys))
    order.sort()
    order &= (1 << bits) - 1
    return order
