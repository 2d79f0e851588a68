"""Sort a job's Flight Recorder dumps into sets that were taken together."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import polars as pl

from flopledger.analytics.assembly.model import Stream
from flopledger.core.frames import US_PER_S

DEFAULT_GROUP = "0"
ONE_HANG_US = 1800 * US_PER_S
"""Ranks stop within this of one another: the longest usual timeout."""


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


def told_apart(groups: pl.DataFrame, entries: pl.DataFrame) -> DumpSet:
    """Groups that were split from one parent can share a name, but each counts for itself."""
    first = pl.col("members").list.first()
    renamed = (
        groups.filter(first.is_not_null())
        .filter(first.n_unique().over("group") > 1)
        .select("rank", "group", own=pl.format("{} of rank {}", "group", first))
        .unique(["rank", "group"])
    )
    if renamed.is_empty():
        return DumpSet(groups, entries)
    return DumpSet._make(
        rows.join(renamed, on=("rank", "group"), how="left", maintain_order="left")
        .with_columns(group=pl.coalesce("own", "group"))
        .drop("own")
        for rows in (groups, entries)
    )


def members_of(groups: pl.DataFrame, entries: pl.DataFrame) -> dict[str, set[int]]:
    members: dict[str, set[int]] = defaultdict(set)
    lists = groups.unique(["group", pl.col("members").list.first().alias("first")])
    for group, ranks in lists.select("group", "members").iter_rows():
        members[group].update(ranks)
    # Gloo's dumps list one group at most, and with no name. But a rank is in the groups it uses.
    for group, rank in entries.select("group", "rank").unique().iter_rows():
        members[group].add(rank)
    # The default group holds everyone, also a frozen rank whose dump is empty.
    everyone = set(range(DumpSet(groups, entries).ranks))
    members.pop("", None)
    if DEFAULT_GROUP in members:
        members[DEFAULT_GROUP] = everyone
    return members


def split_dump_sets(
    groups: pl.DataFrame, entries: pl.DataFrame, streams: Mapping[int, Stream]
) -> list[DumpSet]:
    """A set has one dump of each rank. A rank's further dumps open further sets.

    Folders do not part sets, since each host may write to its own. But where several hold the
    same rank, each folder's dumps stay together.
    """
    latest_us = dict(entries.group_by("stream").agg(pl.col("time_us").max()).iter_rows())
    sizes = dict(entries.group_by("stream").agg(pl.col("finished").sum() + pl.len()).iter_rows())
    taken_us = dict(groups.drop_nulls("taken_us").select("stream", "taken_us").iter_rows())
    at_us = latest_us | taken_us
    by_folder: dict[str, list[dict[int, int]]] = defaultdict(list)
    began_us: dict[tuple[str, int], int] = {}
    copies = set()
    dumps = groups.select("stream", "rank").unique().rows()
    # A frozen rank's dump has no time, and goes last so that it joins a set that has one.
    for stream, rank in sorted(dumps, key=lambda d: (at_us.get(d[0], 2**62), streams[d[0]].order)):
        folder = streams[stream].folder
        # The same dump as pickle and as JSON, or taken twice in one hang.
        if (content := (folder, rank, latest_us.get(stream), sizes.get(stream))) in copies:
            continue
        copies.add(content)
        parts = by_folder[folder]
        fitting = [n for n, part in enumerate(parts) if rank not in part]
        # Whose earlier dump is missing must not have a later one taken for it.
        if stream in at_us:
            fitting = [n for n in fitting[-1:] if at_us[stream] - began_us[folder, n] < ONE_HANG_US]
        if not fitting:
            began_us[folder, len(parts)] = at_us.get(stream, 0)
            parts.append({})
        parts[fitting[0] if fitting else -1][rank] = stream
    sets: list[tuple[int, dict[int, int]]] = []
    for (folder, nth), time_us in sorted(began_us.items(), key=lambda item: (not item[1], item[0])):
        part = by_folder[folder][nth]
        near = (held for at, held in sets if not time_us or abs(at - time_us) < ONE_HANG_US)
        if home := next((held for held in near if held.keys().isdisjoint(part)), None):
            home.update(part)
        else:
            sets.append((time_us, part))
    chosen = (
        pl.col("stream").is_in(pl.Series(list(held.values()), dtype=pl.UInt64).implode())
        for _, held in sorted(sets, key=lambda item: item[0])
    )
    return [told_apart(groups.filter(one), entries.filter(one)) for one in chosen]
