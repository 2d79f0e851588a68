"""One attempt's GPUs over time, and the account that each of them is booked to."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from flopledger.core.frames import US_PER_S
from flopledger.core.results import Entry, Party

Times = NDArray[np.int64]
Rates = NDArray[np.float64]

# A wait in every step would give a row for each. Where a quarter of an hour changes account more
# often than this, its stretches of under a minute are pooled.
_QUARTER_US = 900 * US_PER_S
_MAX_CHANGES = 30
_SHORT_US = 60 * US_PER_S


class Account(NamedTuple):
    entry: Entry
    charged_to: Party | None = None


PRODUCTIVE = Account(Entry.PRODUCTIVE)
UNKNOWN = Account(Entry.UNKNOWN, Party.UNKNOWN)


class Period(NamedTuple):
    account: Account
    start_us: int
    end_us: int
    gpu_us: float


class Transfer(NamedTuple):
    """Of the work between these times, each GPU spent `each_us` on `account` instead."""

    account: Account
    start_us: int
    end_us: int
    each_us: int


class _Claim(NamedTuple):
    account: Account
    starts_us: Times
    ends_us: Times
    gpus: int
    up_to_gpus: int


class Timeline:
    """An earlier claim on a GPU keeps it, and what nothing claims is unknown. So all adds up."""

    def __init__(self, start_us: int, end_us: int, gpus: int) -> None:
        self.start_us, self.end_us, self.gpus = start_us, end_us, gpus
        self._claims: list[_Claim] = []
        self.transfers: list[Transfer] = []

    def claim(self, account: Account, starts_us: ArrayLike, ends_us: ArrayLike, gpus: int) -> None:
        """The same `gpus` GPUs over each stretch, as for a step."""
        self._add(account, starts_us, ends_us, gpus, gpus)

    def claim_singly(self, account: Account, starts_us: ArrayLike, ends_us: ArrayLike) -> None:
        """One GPU for each stretch, as for a GPU's own samples."""
        self._add(account, starts_us, ends_us, 1, self.gpus)

    def _add(
        self, account: Account, starts_us: ArrayLike, ends_us: ArrayLike, gpus: int, up_to: int
    ) -> None:
        starts, ends = (
            np.atleast_1d(np.asarray(times, np.int64)).clip(self.start_us, self.end_us)
            for times in (starts_us, ends_us)
        )
        if (lasts := ends > starts).any():
            self._claims.append(_Claim(account, starts[lasts], ends[lasts], gpus, up_to))

    def settle(self) -> tuple[Counter[Account], list[Period]]:
        """GPU-microseconds by account, and the same with dates."""
        whole_us = (self.end_us - self.start_us) * self.gpus
        if not whole_us:
            return Counter(), []
        if not self._claims:
            period = Period(UNKNOWN, self.start_us, self.end_us, whole_us)
            return Counter({UNKNOWN: whole_us}), [period]
        edges_us, rates = self._sweep()
        if self.transfers:
            _make_transfers(self.transfers, edges_us, rates)
        widths_us = np.diff(edges_us)
        totals = Counter({a: round(float((rate * widths_us).sum())) for a, rate in rates.items()})
        totals[max(totals, key=totals.__getitem__)] += whole_us - totals.total()  # rounding
        return +totals, [p for p in _periods(edges_us, rates) if totals[p.account]]

    def _sweep(self) -> tuple[Times, dict[Account, Rates]]:
        """Every time at which something changes, and each account's GPUs from one to the next."""
        cuts_us = [self.start_us, self.end_us]
        cuts_us += [at for one in self.transfers for at in (one.start_us, one.end_us)]
        claimed = [times for c in self._claims for times in (c.starts_us, c.ends_us)]
        edges_us = np.unique(
            np.concatenate([np.array(cuts_us).clip(self.start_us, self.end_us), *claimed])
        )
        taken = np.zeros(len(edges_us) - 1)
        rates: dict[Account, Rates] = {}
        for claim in self._claims:
            opened, closed = (
                np.bincount(edges_us.searchsorted(times), minlength=len(edges_us))
                for times in (claim.starts_us, claim.ends_us)
            )
            wanted = (opened - closed).cumsum()[:-1] * claim.gpus
            given = np.minimum(wanted, (claim.up_to_gpus - taken).clip(0))
            rates[claim.account] = rates.get(claim.account, 0) + given
            taken += given
        rates[UNKNOWN] = rates.get(UNKNOWN, 0) + self.gpus - taken
        return edges_us, rates


def _make_transfers(
    transfers: list[Transfer], edges_us: Times, rates: dict[Account, Rates]
) -> None:
    """A lost step is lost whole, so only the part of a delay in kept steps is moved."""
    if PRODUCTIVE not in rates:
        return
    kept = rates[PRODUCTIVE].copy()
    work = sum((r for a, r in rates.items() if a.entry is Entry.LOST_WORK), kept)
    if not len(at_work := np.flatnonzero(work)):
        return
    first_us, last_us = int(edges_us[at_work[0]]), int(edges_us[at_work[-1] + 1])
    work_gpu_us = work * np.diff(edges_us)
    for account, start_us, end_us, each_us in transfers:
        from_us, to_us = max(start_us, first_us), min(end_us, last_us)
        inside = slice(*edges_us.searchsorted([from_us, to_us]))
        if to_us <= from_us or not (room_gpu_us := work_gpu_us[inside].sum()):
            continue
        gpu_us = each_us * (to_us - from_us) / (end_us - start_us) * work[inside].max()
        moved = np.minimum(kept[inside] * gpu_us / room_gpu_us, rates[PRODUCTIVE][inside])
        rates[PRODUCTIVE][inside] -= moved
        rates.setdefault(account, np.zeros_like(kept))[inside] += moved


def _periods(edges_us: Times, rates: dict[Account, Rates]) -> Iterator[Period]:
    changes = np.flatnonzero(np.any([rate[1:] != rate[:-1] for rate in rates.values()], axis=0))
    kept = np.concatenate([[0], changes + 1, [len(edges_us) - 1]])
    kept = kept[_worth_keeping(edges_us[kept])]
    times_us, widths_us = edges_us[kept], np.diff(edges_us)
    for account, rate in rates.items():
        gpu_us = np.add.reduceat(rate * widths_us, kept[:-1])
        mean = gpu_us / np.diff(times_us)
        firsts = np.flatnonzero(np.concatenate([[True], mean[1:] != mean[:-1]]))
        bounds_us = np.append(times_us[firsts], times_us[-1]).tolist()
        sums = np.add.reduceat(gpu_us, firsts).tolist()
        for at, amount in enumerate(sums):
            if amount > 0:
                yield Period(account, bounds_us[at], bounds_us[at + 1], amount)


def _worth_keeping(edges_us: Times) -> NDArray[np.bool_]:
    """No pool crosses a quarter of an hour, so hours and days stay exact in every time zone."""
    quarters = edges_us // _QUARTER_US
    _, own, counts = np.unique(quarters, return_inverse=True, return_counts=True)
    stands_alone = (np.diff(edges_us) >= _SHORT_US) | (np.diff(quarters) > 0)
    bounds_one = np.append(stands_alone, True) | np.insert(stands_alone, 0, True)
    return np.asarray(bounds_one | (counts[own] <= _MAX_CHANGES))
