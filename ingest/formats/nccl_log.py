"""NCCL's debug output (NCCL_DEBUG=INFO) and PyTorch's watchdog, in a file with no training step."""

from flopledger.core.frames import Frames
from flopledger.core.traces import NCCL_LINES
from flopledger.ingest.parsing import nccl_lines
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source

HOSTING_FORMATS = ("job_stderr", "nccl_tests")
"""Besides the trainers' logs, these can hold NCCL's lines."""


def recognises(source: Source) -> bool:
    return any(nccl_lines.is_nccl_text(block.decode(errors="replace")) for block in source.blocks())


def read(reading: Reading) -> Frames:
    lines = nccl_lines.read_source(reading.source, reading.times)
    reading.records = len(lines)
    reading.require_records(
        "communicator, collective or timeout among NCCL's lines; set NCCL_DEBUG_SUBSYS=INIT,COLL"
    )
    return {NCCL_LINES: lines}


def within(reading: Reading, frames: Frames) -> Frames:
    """Any job's output can hold NCCL's lines among its own."""
    lines = nccl_lines.read_source(reading.source, reading.times)
    return frames if lines.is_empty() else {**frames, NCCL_LINES: lines}


def tells_of_a_job(source: Source) -> bool:
    """A hang before the first step leaves a log with none, which is still worth reading."""
    return any(b"collective operation timeout" in block for block in source.blocks())


FORMAT = Format("nccl_log", recognises, read)
