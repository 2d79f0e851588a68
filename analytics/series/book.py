"""One job's summaries, kept between passes. Only those that news bears on are made again."""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import polars as pl

from flopledger.analytics import spans
from flopledger.analytics.series import runs
from flopledger.analytics.series.summary import Summary, merged, summarise
from flopledger.analytics.series.terms import WINDOW_US, Terms
from flopledger.analytics.spans import Span

# News of the past, as from a host whose clock is wrong, tends to go on from where it was.
_RESTLESS_US = 12 * WINDOW_US


class Samples(Protocol):
    def batches(
        self, gpus: Collection[str], from_us: int, until_us: int
    ) -> Iterator[tuple[int, pl.DataFrame]]:
        """The stretch in whole windows that fit in memory, each with the time that it ends at."""


@dataclass(frozen=True)
class Series:
    """What the stages know of a job's GPU samples."""

    summary: Summary
    models: list[str]
    readings: Callable[[int, int], pl.DataFrame]
    """Each GPU's clock, heat and errors from one time to another, to set beside a finding."""

    @cached_property
    def use(self) -> pl.DataFrame:
        return runs.with_usual_gaps(self.summary.use)

    @cached_property
    def power(self) -> pl.DataFrame:
        return runs.with_usual_gaps(self.summary.power)


class _Block(NamedTuple):
    from_us: int
    until_us: int
    terms: object
    summary: Summary | None


class SeriesBook:
    """A block is never longer than it is old. So there are few, and a sample that comes late
    costs about as much as the time that it is late by."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self._settled: tuple[list[_Block], Summary | None] = [], None

    def update(
        self, terms: Terms, span_us: Span, news_us: Sequence[Span], samples: Samples
    ) -> Summary | None:
        """`news_us` are the first and last times of the samples that came since the last call."""
        first_us = span_us[0] // WINDOW_US * WINDOW_US
        end_us = (span_us[1] // WINDOW_US + 1) * WINDOW_US
        standing = [
            block
            for block in self._blocks
            if first_us <= block.from_us < block.until_us <= end_us
            and not _is_touched(block, news_us)
            and block.terms == terms.within(block.from_us, block.until_us)
        ]
        self._blocks, blocks = standing, list[_Block]()
        restless_us = [(start_us, last_us + _RESTLESS_US) for start_us, last_us in news_us]
        for block in self._filled(terms, first_us, end_us, samples):
            blocks.append(block)
            _join_the_old(blocks, terms, end_us, spans.merged(restless_us))
        self._blocks = blocks
        earlier, known = blocks[:-1], self._settled[0]
        if len(earlier) != len(known) or any(map(operator.is_not, earlier, known)):
            self._settled = earlier, merged([block.summary for block in earlier])
        return merged([self._settled[1], blocks[-1].summary])

    def _filled(self, terms: Terms, at_us: int, end_us: int, samples: Samples) -> Iterator[_Block]:
        for block in (*self._blocks, None):
            gap_end_us = block.from_us if block else end_us
            if at_us < gap_end_us:
                holds = (h for h in terms.holds if h.start_us < gap_end_us and h.end_us >= at_us)
                gpus = frozenset[str]().union(*(hold.gpus for hold in holds))
                for until_us, rows in samples.batches(gpus, at_us, gap_end_us):
                    summary = summarise(terms.held(rows, at_us, until_us), terms)
                    yield _Block(at_us, until_us, terms.within(at_us, until_us), summary)
                    at_us = until_us
            if block:
                yield block
                at_us = block.until_us


def _is_touched(block: _Block, spans_us: Sequence[Span]) -> bool:
    return any(first < block.until_us and last >= block.from_us for first, last in spans_us)


def _join_the_old(
    blocks: list[_Block], terms: Terms, now_us: int, restless_us: Sequence[Span]
) -> None:
    while len(blocks) > 1:
        earlier, later = blocks[-2:]
        both = _Block(earlier.from_us, later.until_us, None, None)
        age_us = now_us - 2 * WINDOW_US - both.until_us
        if both.until_us - both.from_us > age_us or _is_touched(both, restless_us):
            return
        summary = merged([earlier.summary, later.summary])
        blocks[-2:] = [both._replace(terms=terms.within(*both[:2]), summary=summary)]
