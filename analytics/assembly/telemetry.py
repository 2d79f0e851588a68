"""Give traces, dumps and GPU series to the jobs that they belong to."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import polars as pl

from flopledger.analytics.assembly.host_folders import hosts_folders_joined, span_us
from flopledger.analytics.assembly.matching import Directory, job_beside, jobs_by_folder
from flopledger.analytics.assembly.model import Job, Stream
from flopledger.analytics.assembly.side_by_side import separate_jobs
from flopledger.core.frames import with_epoch_us
from flopledger.core.pipeline_ops import PIPELINE_OPS
from flopledger.core.traces import NCCL_LINES

_NAMED_AFTER_THEIR_JOB = ("job_stderr", "nccl_ras")


class Piece(NamedTuple):
    """One process's trace, one dump, or one GPU's series in one file."""

    stream: int
    source: str
    """The table that holds it."""
    host: str | None
    gpu: str | None
    start_us: int | None
    end_us: int | None
    mark: str
    """A trace's widest communicator, or a dump's rank."""
    comms: Sequence[str] = ()
    busy_share: float | None = None
    """How much of its time a trace spent inside collectives."""


def bind(jobs: list[Job], pieces: Sequence[Piece], streams: Mapping[int, Stream]) -> list[Job]:
    """Adds to `jobs`, and returns new ones for what belongs to none of them."""
    if not pieces:
        return []
    directory = Directory(jobs)
    forced = {job.job_id: job for job in jobs}
    made: list[Job] = []
    loose: list[Piece] = []
    bound_by_host: set[int] = set()
    logged = {stream for job in jobs for stream in job.streams}
    for piece in pieces:
        stream = streams[piece.stream]
        # NCCL's lines inside a trainer's log are already that log's job's.
        if piece.source == NCCL_LINES.name and piece.stream in logged:
            continue
        if name := stream.options.job:
            if name not in forced:
                made.append(forced.setdefault(name, Job(name)))
            _give(piece, forced[name])
            continue
        if piece.source == PIPELINE_OPS.name:
            # It holds all the ranks of a job, and no date that could tie it to another input.
            made.append(Job(PurePosixPath(stream.path).name.partition(".")[0] or "stdin"))
            _give(piece, made[-1])
            continue
        # The numbers in a trace's own name are its rank or its process.
        is_named = piece.gpu or stream.format in _NAMED_AFTER_THEIR_JOB
        place = stream.path if is_named else stream.folder
        owners = [] if piece.gpu and stream.is_live else directory.named_in(place)[:1]
        if not owners and piece.start_us and piece.end_us:
            owners = directory.on_host(piece.host, piece.start_us, piece.end_us)
            if piece.gpu and owners:
                bound_by_host.add(piece.stream)
            elif len(owners) > 1:
                owners = []  # jobs shared the host, and the process could be any one's
        for owner in owners:
            _give(piece, owner)
        # A scraped GPU has no folder, and with no allocation it is simply a free GPU.
        if not owners and not (piece.gpu and stream.is_live):
            loose.append(piece)

    by_folder = jobs_by_folder(jobs, streams)
    folders: dict[str, list[Piece]] = defaultdict(list)
    for piece in loose:
        # The rest of a fleet's file is GPUs that no job held.
        if piece.stream not in bound_by_host:
            folders[streams[piece.stream].folder].append(piece)
    for folder, held in hosts_folders_joined(folders):
        taken: set[int] = set()
        for own in sorted(separate_jobs(held), key=len, reverse=True):
            job = job_beside(folder, *span_us(own), by_folder)
            if job is None and all(p.source == NCCL_LINES.name and not p.mark for p in own):
                continue
            if job is None or id(job) in taken:
                job = Job(PurePosixPath(folder).name or "stdin")
                made.append(job)
            taken.add(id(job))
            for piece in own:
                _give(piece, job)
    return made


def _give(piece: Piece, job: Job) -> None:
    job.streams.add(piece.stream)
    if piece.gpu:
        job.gpus.add(piece.gpu)


def find_pieces(spans: pl.DataFrame, devices: pl.DataFrame) -> list[Piece]:
    # One scrape's readings can carry different times, but never the same field twice.
    is_series = (pl.col("samples") > 1) & (pl.col("end_us") > pl.col("start_us"))
    spans = with_epoch_us(spans).filter((pl.col("gpu") == "") | is_series)
    spans = spans.with_columns(pl.col("comms").fill_null([]))
    places = devices.select("stream", "gpu", gpu_host="host")
    pieces = (
        spans.join(places, on=("stream", "gpu"), how="left")
        .with_columns(host=pl.coalesce("gpu_host", "host"))
        .with_columns(pl.col("host", "gpu").replace("", None))
    )
    return [Piece(*row) for row in pieces.sort("stream", "gpu").select(Piece._fields).iter_rows()]
