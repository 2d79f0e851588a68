"""Give traces, dumps and GPU series to the jobs that they belong to."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import PurePosixPath
from typing import NamedTuple

import polars as pl

from flopledger.analytics.assembly.matching import Directory, job_beside, jobs_by_folder
from flopledger.analytics.assembly.model import Job, Stream
from flopledger.analytics.assembly.side_by_side import separate_jobs
from flopledger.core.facts import COLLECTIVES, RECORDER_GROUPS
from flopledger.core.frames import US_PER_S, Table, with_epoch_us
from flopledger.core.pipeline_ops import PIPELINE_OPS
from flopledger.core.traces import NCCL_LINES, TRACE_EVENTS

_ONE_HANG_US = 1800 * US_PER_S
_ONE_STEP_US = 60 * US_PER_S
_NAMED_AFTER_THEIR_JOB = ("job_stderr", "nccl_ras")
_BY_RANK = (RECORDER_GROUPS, TRACE_EVENTS)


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
    for folder, held in _hosts_folders_joined(folders):
        taken: set[int] = set()
        for own in sorted(separate_jobs(held), key=len, reverse=True):
            job = job_beside(folder, *_span_us(own), by_folder)
            if job is None and all(p.source == NCCL_LINES.name and not p.mark for p in own):
                continue
            if job is None or id(job) in taken:
                job = Job(PurePosixPath(folder).name or "stdin")
                made.append(job)
            taken.add(id(job))
            for piece in own:
                _give(piece, job)
    return made


def _span_us(pieces: Sequence[Piece]) -> tuple[int | None, int | None]:
    times_us = [
        time_us for piece in pieces for time_us in (piece.start_us, piece.end_us) if time_us
    ]
    return min(times_us, default=None), max(times_us, default=None)


def _hosts_folders_joined(folders: Mapping[str, list[Piece]]) -> list[tuple[str, list[Piece]]]:
    """Where each host wrote to a folder of its own, they count as the folder above them."""
    joined: list[tuple[str, list[Piece]]] = []
    for folder, held in sorted(folders.items()):
        for at, (other, others) in enumerate(joined):
            outer, inner = sorted(PurePosixPath(one).parent for one in (folder, other))
            is_near = inner.is_relative_to(outer)
            if _share_a_communicator(held, others) or (is_near and _are_of_one_run(held, others)):
                pairs = zip(PurePosixPath(folder).parts, PurePosixPath(other).parts, strict=False)
                common = [part for part, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
                others += held
                joined[at] = (str(PurePosixPath(*common)), others)
                break
        else:
            joined.append((folder, held))
    return joined


def _marks(pieces: Sequence[Piece], table: Table) -> set[str]:
    return {piece.mark for piece in pieces if piece.source == table.name}


def _share_a_communicator(these: Sequence[Piece], those: Sequence[Piece]) -> bool:
    comms = _marks(these, COLLECTIVES)
    return any(piece.mark in comms for piece in those if piece.source == COLLECTIVES.name)


def _are_of_one_run(these: Sequence[Piece], those: Sequence[Piece]) -> bool:
    """Other ranks' files of the same kind, or files of another kind from the same moment."""
    sources, other_sources = ({piece.source for piece in own} for own in (these, those))
    if sources & other_sources:
        return any(_one_set(these, those, table) for table in _BY_RANK)
    (start_us, end_us), (other_start_us, other_end_us) = _span_us(these), _span_us(those)
    if not (start_us and end_us and other_start_us and other_end_us):
        return False
    is_traced = sources | other_sources <= {table.name for table in (COLLECTIVES, *_BY_RANK)}
    # A hang's dumps can hold only what came after the last finished collective.
    apart_us = max(start_us, other_start_us) - min(end_us, other_end_us)
    return is_traced and apart_us < _ONE_STEP_US


def _one_set(these: Sequence[Piece], those: Sequence[Piece], table: Table) -> bool:
    """Different ranks, at about the same time. A frozen rank's dump has no time at all."""
    ranks, other_ranks = _marks(these, table), _marks(those, table)
    last_us, other_last_us = _span_us(these)[1], _span_us(those)[1]
    is_apart = last_us and other_last_us and abs(last_us - other_last_us) > _ONE_HANG_US
    return bool(ranks and other_ranks) and ranks.isdisjoint(other_ranks) and not is_apart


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
