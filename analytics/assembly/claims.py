"""What other evidence could say about a scheduler's jobs, without a look at those jobs.

Grouping finds a job by an id, by a host and a time, or by a folder and a time. A job that no claim
reaches can be left out of it, and everything comes out the same. A claim may be too wide, which
costs only time. A new way to find a job needs its claim here.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import PurePosixPath

import polars as pl

from flopledger.analytics.assembly import placing
from flopledger.analytics.assembly.evidence import Evidence
from flopledger.analytics.assembly.log_facts import settings_of
from flopledger.analytics.assembly.matching import words_in
from flopledger.analytics.assembly.model import Job, Stream
from flopledger.analytics.assembly.telemetry import Piece
from flopledger.analytics.health.book import AFTER_END_US
from flopledger.analytics.health.fault import Fault
from flopledger.core.frames import FLAG, INT, TEXT, US_PER_HOUR
from flopledger.core.host_columns import short_hosts
from flopledger.core.hosts import short_host
from flopledger.core.options import ANNOTATION
from flopledger.core.place_rows import FOREVER_US
from flopledger.core.places import Places

ANYWHERE, NO_HOST = "/anywhere", "/no host"
"""Places that are no hosts: every attempt is in the first, and one that names none in both."""
STRETCH = {"place": TEXT, "start_us": INT, "end_us": INT}
_CLAIM = {"key": TEXT, **STRETCH, "is_lasting": FLAG}

Claim = tuple[str, str, int, int, bool]


def scheduled_jobs(evidence: Evidence) -> Iterator[Job]:
    """As their scheduler's records alone describe them."""
    for by_name in (evidence.allocated, evidence.from_events):
        for own in by_name.values():
            yield from own


def claimed_ids(evidence: Evidence, jobs: Sequence[Job]) -> set[str]:
    """Ids that some other input, or some other job, could mean."""
    ids = {job.job_id for job in jobs if not job.is_scheduled}
    uses = Counter(alias for job in jobs for alias in {job.job_id, *job.aliases})
    ids.update(alias for alias, count in uses.items() if count > 1)
    ids.update(job.settings.get("run", "") for job in (*jobs, *scheduled_jobs(evidence)))
    for stream in evidence.streams.values():
        ids.update(_ids_in(stream.path, stream.folder))
        ids.update(filter(None, (stream.options.job, stream.options.run)))
        if stream.format == ANNOTATION:
            ids |= {stream.path, stream.path.partition("/")[2]}
    for key, facts in evidence.side_facts.items():
        if key in evidence.streams and evidence.streams[key].format == "job_stderr":
            ids.add(settings_of(facts).get("slurm_job_id", ""))
    return ids - {""}


@lru_cache(2**17)
def _ids_in(path: str, folder: str) -> tuple[str, ...]:
    return (*words_in(path), *_ids_in(folder, "")) if folder else tuple(words_in(path))


def is_beside(folder: str, others: Collection[str] | None) -> bool:
    """Whether what lies in `folder` could be given to a job with a file in one of `others`.

    None stands for any folder.
    """
    return others is None or any(_is_beside(folder, other) for other in others)


@lru_cache(2**16)
def _is_beside(folder: str, other: str) -> bool:
    # One more than `job_beside` looks up, since the folders of a job's hosts count as their parent.
    above = [PurePosixPath(folder), *PurePosixPath(folder).parents[:3]]
    return PurePosixPath(other) in above[:3] or PurePosixPath(other).parent in above


def claimed_stretches(
    evidence: Evidence,
    jobs: Sequence[Job],
    pieces: Sequence[Piece],
    faults: Iterable[Fault],
    folders: Collection[str] | None,
) -> pl.DataFrame:
    """`folders` hold the schedulers' records. With None, the jobs sought have logs or traces too.

    A claim keeps its `key` and place as it grows. One that `is_lasting` needs the job in every
    grouping. Scraped GPUs only add to its results.
    """
    places = evidence.places
    claims = [
        *_of_trainers(evidence, jobs, folders),
        *_of_pieces(evidence, jobs, pieces, folders),
    ]
    for fault in faults:
        if fault.start_us and not fault.is_standing:
            host = fault.host(places)
            span_us = fault.start_us - AFTER_END_US, fault.end_us or fault.start_us
            where = (short_host(host), NO_HOST) if host else (ANYWHERE,)
            claims += [(str(hash(fault.signature)), place, *span_us, True) for place in where]
    return (
        pl.DataFrame(claims, _CLAIM, orient="row")
        .group_by("key", "place", "is_lasting")
        .agg(pl.col("start_us").min(), pl.col("end_us").max())
        .select(*_CLAIM)
    )


def of_aliases(names: Iterable[str], places: Places) -> pl.DataFrame:
    """Results that still have such a name for a host would now have its machine's."""
    aliases = filter(places.is_alias, names)
    claims = [("alias", name, places.alias_since_us(name), FOREVER_US, True) for name in aliases]
    return pl.DataFrame(claims, _CLAIM, orient="row")


def _of_trainers(
    evidence: Evidence, jobs: Sequence[Job], folders: Collection[str] | None
) -> Iterator[Claim]:
    for job in jobs:
        keys = job.streams & evidence.logged.keys()
        logs = [evidence.streams[key] for key in keys if key in evidence.streams]
        # Any allocation can be a rival for the logs and traces of another.
        if not (folders is None or logs or any(attempt.sdk for attempt in job.attempts)):
            continue
        tailed = {short_host(log.host) for log in logs} - {""}
        is_near = any(
            is_beside(log.folder, folders) and not _names(log.path, log, job) for log in logs
        )
        for at, attempt in enumerate(job.attempts):
            held = set(map(short_host, attempt.hosts))
            by_folder = {ANYWHERE} if is_near and tailed.isdisjoint(held) else set()
            span_us = _inside(attempt.start_us or 0, attempt.end_us or 0)
            for place in tailed | held | by_folder if attempt.is_dated else ():
                yield f"{job.job_id} {at}", place, *span_us, True


def _inside(start_us: int, end_us: int) -> tuple[int, int]:
    """A host's next job often starts as the last one ends, and is no rival of it."""
    return (start_us + 1, end_us - 1) if end_us - start_us > 2 else (start_us, end_us)


def insides(attempts: pl.DataFrame) -> pl.DataFrame:
    """The stretches in which those attempts held a host."""
    held = by_place(attempts).filter(~pl.col("place").is_in((ANYWHERE, NO_HOST))).drop_nulls()
    return held.select("place", pl.col("start_us") + 1, pl.col("end_us") - 1)


def _names(path: str, stream: Stream, job: Job) -> bool:
    """Then no folder or time decides whose the stream is."""
    is_forced = bool(stream.options.job)
    return is_forced or (job.is_scheduled and not job.aliases.isdisjoint(_ids_in(path, "")))


def loose_pieces(evidence: Evidence, jobs: Sequence[Job], pieces: Sequence[Piece]) -> list[Piece]:
    """Those that their folder placed, and not their host or their name."""
    streams, holders = evidence.streams, defaultdict(list)
    traced = {piece.stream for piece in pieces if not piece.gpu}
    for job in jobs:
        if own := traced & job.streams:
            held = {short_host(host) for attempt in job.attempts for host in attempt.hosts}
            for key in own:
                holders[key].append((job, held))

    def is_placed(piece: Piece) -> bool:
        stream, host = streams[piece.stream], short_host(piece.host or "")
        return any(
            (piece.start_us and host in held) or _names(stream.folder, stream, job)
            for job, held in holders.get(piece.stream, ())
        )

    others = [p for p in pieces if not (p.gpu and streams[p.stream].is_live)]
    return [p for p in placing.pieces_on_machines(others, evidence.places) if not is_placed(p)]


def _of_pieces(
    evidence: Evidence,
    jobs: Sequence[Job],
    pieces: Sequence[Piece],
    folders: Collection[str] | None,
) -> Iterator[Claim]:
    streams = evidence.streams
    for piece in placing.pieces_on_machines(pieces, evidence.places):
        if piece.start_us and piece.end_us:
            is_scraped = bool(piece.gpu) and streams[piece.stream].is_live
            host = short_host(piece.host or "")
            yield str(piece.stream), host, piece.start_us, piece.end_us, not is_scraped
    for piece in loose_pieces(evidence, jobs, pieces):
        folder = streams[piece.stream].folder
        if piece.start_us and piece.end_us and is_beside(folder, folders):
            yield folder, ANYWHERE, piece.start_us - US_PER_HOUR, piece.end_us + US_PER_HOUR, True


def growth(claims: pl.DataFrame, earlier: pl.DataFrame) -> pl.DataFrame:
    """The stretches that the earlier claims did not cover."""
    both = claims.join(earlier, on=("key", "place", "is_lasting"), how="left", suffix="_was")
    start_us, end_us, was_from_us, was_to_us = (
        pl.col(f"{edge}_us{suffix}") for suffix in ("", "_was") for edge in ("start", "end")
    )
    parts = (
        both.filter(was_from_us.is_null()),
        both.filter(start_us < was_from_us).with_columns(end_us=was_from_us),
        both.filter(end_us > was_to_us).with_columns(start_us=was_to_us),
    )
    return pl.concat(part.select(*STRETCH) for part in parts)


def by_place(attempts: pl.DataFrame) -> pl.DataFrame:
    """From `job_id`, `hosts`, `start_us` and `end_us`, a row for each place of each attempt."""
    attempts = attempts.select("job_id", "start_us", "end_us", place="hosts")
    named = attempts.explode("place")
    names = named.select(pl.col("place").unique().drop_nulls())
    short = names.select(short_hosts(pl.col("place"))).to_series()
    return pl.concat(
        [
            named.with_columns(pl.col("place").replace(names["place"], short).fill_null(NO_HOST)),
            attempts.with_columns(place=pl.lit(ANYWHERE)),
        ]
    )


def extents(stretches: pl.DataFrame) -> pl.DataFrame:
    return stretches.group_by("place").agg(pl.col("start_us").min(), pl.col("end_us").max())


def reached(attempts: pl.DataFrame, stretches: pl.DataFrame) -> set[str]:
    """The jobs with an attempt in one of the stretches. One with no date is in any endless one."""
    reach = stretches.sort("start_us").select(
        "place", from_us="start_us", until_us=pl.col("end_us").cum_max().over("place")
    )
    held = by_place(attempts).join(reach.select("place"), on="place", how="semi")
    dated = (
        held.drop_nulls(["start_us", "end_us"])
        .sort("end_us")
        .join_asof(reach, left_on="end_us", right_on="from_us", by="place", check_sortedness=False)
        .filter(pl.col("until_us") >= pl.col("start_us"))
    )
    undated = held.filter(pl.any_horizontal(pl.col("start_us", "end_us").is_null()))
    always = stretches.filter(pl.col("end_us") == FOREVER_US)
    return {*dated["job_id"], *undated.join(always, on="place", how="semi")["job_id"]}
