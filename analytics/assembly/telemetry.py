"""Give traces, dumps and GPU series to the jobs that they belong to."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

import polars as pl

from flopledger.analytics.assembly.matching import Directory, job_beside, jobs_by_folder
from flopledger.analytics.assembly.model import Job, Stream
from flopledger.core.facts import COLLECTIVES, GPU_DEVICES, RECORDER_ENTRIES, RECORDER_GROUPS
from flopledger.core.frames import Frames
from flopledger.core.results import GPU_METRICS

_SPAN = (pl.col("time_us").min().alias("start_us"), pl.col("time_us").max().alias("end_us"))


class _Piece(NamedTuple):
    """One process's trace, one dump, or one GPU's series in one file."""

    stream: int
    host: str | None
    gpu: str | None
    start_us: int | None
    end_us: int | None


def bind(jobs: list[Job], facts: Frames, streams: Mapping[int, Stream]) -> list[Job]:
    """Adds to `jobs`, and returns new ones for what belongs to none of them."""
    pieces = _pieces(facts)
    if not pieces:
        return []
    directory = Directory(jobs)
    forced = {job.job_id: job for job in jobs}
    made: list[Job] = []
    loose: list[_Piece] = []
    bound_by_host: set[int] = set()
    for piece in pieces:
        stream = streams[piece.stream]
        if name := stream.options.job:
            if name not in forced:
                made.append(forced.setdefault(name, Job(name)))
            _give(piece, forced[name])
            continue
        # The numbers in a trace's own name are its rank or its process.
        owners = directory.named_in(stream.path if piece.gpu else stream.folder)[:1]
        if not owners and piece.start_us and piece.end_us:
            owners = directory.on_host(piece.host, piece.start_us, piece.end_us)
            if piece.gpu and owners:
                bound_by_host.add(piece.stream)
            elif len(owners) > 1:
                owners = []  # jobs shared the host, and the process could be any one's
        for owner in owners:
            _give(piece, owner)
        if not owners:
            loose.append(piece)

    by_folder = jobs_by_folder(jobs, streams)
    folders: dict[str, list[_Piece]] = defaultdict(list)
    for piece in loose:
        # The rest of a fleet's file is GPUs that no job held.
        if piece.stream not in bound_by_host:
            folders[streams[piece.stream].folder].append(piece)
    for folder, held in sorted(folders.items()):
        times_us = [t for piece in held for t in (piece.start_us, piece.end_us) if t]
        span = (min(times_us, default=None), max(times_us, default=None))
        if not (job := job_beside(folder, *span, by_folder)):
            job = Job(PurePosixPath(folder).name or "stdin")
            made.append(job)
        for piece in held:
            _give(piece, job)
    return made


def _give(piece: _Piece, job: Job) -> None:
    job.streams.add(piece.stream)
    if piece.gpu:
        job.gpus.add(piece.gpu)


def _pieces(facts: Frames) -> list[_Piece]:
    traces = facts[COLLECTIVES].group_by("stream").agg(pl.col("host").min(), *_SPAN)
    dumps = (
        facts[RECORDER_GROUPS]
        .select(pl.col("stream").unique())
        .join(facts[RECORDER_ENTRIES].group_by("stream").agg(*_SPAN), on="stream", how="left")
    )
    # One scrape's readings can carry different times, but never the same field twice.
    is_series = pl.max_horizontal(pl.col(pl.Float64).count()) > 1
    series = facts[GPU_METRICS].group_by("gpu").agg(*_SPAN, is_series=is_series).filter("is_series")
    series = facts[GPU_DEVICES].join(series, on="gpu")
    pieces = pl.concat([traces, dumps, series], how="diagonal").select(_Piece._fields)
    return [_Piece(*row) for row in pieces.sort("stream", "gpu").iter_rows()]
