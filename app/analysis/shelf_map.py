"""Where and when the shelved jobs ran, and where their records lie."""

import polars as pl

from flopledger.analytics.assembly import claims
from flopledger.analytics.assembly.evidence import Evidence
from flopledger.analytics.assembly.shelving import Grouping
from flopledger.core.places import Places
from flopledger.sql import shelf
from flopledger.sql.store import Store

# Files beside a folder's only job are that job's, so a folder of many must not seem to have one.
_KEPT_OF_A_FOLDER = 64


class ShelfMap:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._extents = pl.DataFrame(schema=claims.STRETCH)
        self.folders: dict[str, tuple[int, int]] = {}
        self._record_streams: set[int] = set()
        self._kept_of: dict[int, set[str]] = {}

    @property
    def latest_us(self) -> int:
        return self._extents.select(pl.max("end_us")).item() or 0

    def alias_claims(self, places: Places) -> pl.DataFrame:
        return claims.of_aliases(self._extents["place"] if places.has_aliases else (), places)

    def note_attempts(self, attempts: pl.DataFrame) -> None:
        held = claims.by_place(attempts).select(*claims.STRETCH)
        self._extents = claims.extents(pl.concat([self._extents, held]))

    def note_folders(self, evidence: Evidence) -> None:
        for key, start_us, end_us in shelf.read_stream_spans(self._store).iter_rows():
            if key in evidence.streams:
                self._record_streams.add(key)
                folder = evidence.streams[key].folder
                times_us = [t for t in (*self.folders.get(folder, ()), start_us, end_us) if t]
                self.folders[folder] = min(times_us, default=0), max(times_us, default=0)

    def spans_us(self) -> dict[str, tuple[int, int]]:
        """The first and last time of the shelved jobs, by host and by folder. 0 is unknown."""
        hosts = self._extents.filter(~pl.col("place").is_in((claims.ANYWHERE, claims.NO_HOST)))
        by_host = {host: (first, last) for host, first, last in hosts.fill_null(0).iter_rows()}
        return self.folders | by_host

    def claimed_ids(self, grouping: Grouping) -> set[str]:
        evidence, jobs, pieces = grouping
        ids, streams = claims.claimed_ids(evidence, jobs), evidence.streams
        loose = {
            streams[p.stream].folder for p in pieces if not (p.gpu and streams[p.stream].is_live)
        }
        for key in self._record_streams & streams.keys():
            if any(claims.is_beside(folder, [streams[key].folder]) for folder in loose):
                if key not in self._kept_of:
                    self._kept_of[key] = shelf.some_names(self._store, key, _KEPT_OF_A_FOLDER)
                ids |= self._kept_of[key]
        return ids

    def held_in(self, stretches: pl.DataFrame, among: str = "1") -> set[str]:
        """The present is later than all that is shelved, so most passes need no query.

        `among` is one of the conditions in `sql.shelf`.
        """
        near = stretches.join(self._extents, on="place", suffix="_held").filter(
            (pl.col("start_us") <= pl.col("end_us_held")).fill_null(True),
            (pl.col("end_us") >= pl.col("start_us_held")).fill_null(True),
        )
        if near.is_empty():
            return set()
        from_us, to_us = near.select(pl.col("start_us").min(), pl.col("end_us").max()).row(0)
        return claims.reached(shelf.read_attempts(self._store, from_us, to_us, among), near)
