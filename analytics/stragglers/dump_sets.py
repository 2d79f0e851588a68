"""Sort a job's Flight Recorder dumps into sets that were taken together."""

from collections.abc import Mapping
from typing import NamedTuple

import polars as pl

from flopledger.analytics.assembly.model import Stream


class DumpSet(NamedTuple):
    groups: pl.DataFrame
    entries: pl.DataFrame

    @property
    def ranks(self) -> int:
        named = pl.concat([self.groups["rank"], self.groups["members"].list.max()])
        return int(named.sort(nulls_last=False)[-1]) + 1

    @property
    def collectives(self) -> int:
        return self.entries.filter(~pl.col("is_p2p")).select("group", "seq").n_unique()


def split_dump_sets(
    groups: pl.DataFrame, entries: pl.DataFrame, streams: Mapping[int, Stream]
) -> list[DumpSet]:
    """A set has one dump of each rank. A rank's further dumps open further sets.

    Folders do not part sets, since each host may write to its own. But where several hold the
    same rank, each folder's dumps stay together.
    """
    latest_us = dict(entries.group_by("stream").agg(pl.col("time_us").max()).iter_rows())
    sizes = dict(entries.group_by("stream").len().iter_rows())
    by_folder: dict[tuple[str, int], dict[int, int]] = {}
    copies = set()
    dumps = groups.select("stream", "rank").unique().rows()
    for stream, rank in sorted(dumps, key=lambda d: (latest_us.get(d[0], 0), streams[d[0]].order)):
        folder = streams[stream].folder
        # The same dump as pickle and as JSON.
        if (content := (folder, rank, latest_us.get(stream), sizes.get(stream))) in copies:
            continue
        copies.add(content)
        nth = 0
        while rank in by_folder.setdefault((folder, nth), {}):
            nth += 1
        by_folder[folder, nth][rank] = stream
    sets: list[dict[int, int]] = []
    for _, part in sorted(by_folder.items()):
        if home := next((held for held in sets if held.keys().isdisjoint(part)), None):
            home.update(part)
        else:
            sets.append(part)
    chosen = (
        pl.col("stream").is_in(pl.Series(list(s.values()), dtype=pl.UInt64).implode()) for s in sets
    )
    return [DumpSet(groups.filter(one), entries.filter(one)) for one in chosen]
