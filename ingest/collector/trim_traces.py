"""Keep a node's NCCL Inspector files within a budget of disk.

The Inspector never rotates its file, and does not open it for appending, so truncating the file
would not move the writer. This frees old blocks instead. Size, offsets and the first block, by
which the collector knows a file, all stay as they were.

It uses only the standard library, so a node can run a copy with its own python3.
"""

from __future__ import annotations

import argparse
import ctypes
import math
import os
import re
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

HEAD_BYTES = 4096
# A file this quiet belongs to a process that has ended, and has long been read.
QUIET_S = 600
_PUNCH_HOLE_KEEP_SIZE = 0x03
_FOLDER_PREFIX = "nccl-inspector-"


class Trace(NamedTuple):
    path: str
    descriptor: int
    status: os.stat_result

    @property
    def used_bytes(self) -> int:
        return min(self.status.st_blocks * 512, self.status.st_size)


def trim(folder: Path, node: str | None, budget_bytes: int, keep_s: float) -> list[str]:
    """One pass. Returns what could not be done; the other files are trimmed all the same."""
    problems: list[str] = []
    now_s = time.time()
    with ExitStack() as opened:
        traces = []
        for trace in _traces(folder, node, now_s - keep_s, problems):
            opened.callback(os.close, trace.descriptor)
            traces.append(trace)
        for trace, share_bytes in _shares(traces, budget_bytes, now_s):
            try:
                _free(trace, share_bytes)
            except OSError as error:
                problems.append(f"{trace.path!r}: cannot free blocks: {error.strerror}")
    return problems


def _traces(
    folder: Path, node: str | None, oldest_s: float, problems: list[str]
) -> Iterator[Trace]:
    """Opens the files that hold something to free, and deletes those past their time."""
    host = re.escape(node) + r"(\..+)?" if node else ".+"
    pattern = re.compile(host + r"-pid\d+\.log")
    # Users own these folders and this may run as root, so no link is followed.
    for parent, folders, names, parent_fd in os.fwalk(folder.resolve()):
        for name in filter(pattern.fullmatch, names):
            path = f"{parent}/{name}"
            try:
                status = os.stat(name, dir_fd=parent_fd, follow_symlinks=False)
                if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
                    continue
                if status.st_mtime < oldest_s:
                    os.unlink(name, dir_fd=parent_fd)
                elif status.st_blocks * 512 > 4 * HEAD_BYTES:
                    flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
                    descriptor = os.open(name, flags, dir_fd=parent_fd)
                    if os.path.samestat(status, os.fstat(descriptor)):
                        yield Trace(path, descriptor, status)
                    else:
                        os.close(descriptor)
            except FileNotFoundError:
                continue
            except OSError as error:
                problems.append(f"{path!r}: {error.strerror}")
        for name in (name for name in folders if name.startswith(_FOLDER_PREFIX)):
            with suppress(OSError):  # It is not empty.
                if os.stat(name, dir_fd=parent_fd).st_mtime < oldest_s:
                    os.rmdir(name, dir_fd=parent_fd)


def _shares(traces: list[Trace], budget_bytes: int, now_s: float) -> Iterator[tuple[Trace, int]]:
    """Files being written share the budget evenly; quiet ones get the rest, newest first."""
    active = [trace for trace in traces if now_s - trace.status.st_mtime < QUIET_S]
    quiet = [trace for trace in traces if now_s - trace.status.st_mtime >= QUIET_S]
    active.sort(key=lambda trace: trace.used_bytes)
    quiet.sort(key=lambda trace: -trace.status.st_mtime)
    for index, trace in enumerate(active + quiet):
        share_bytes = min(trace.used_bytes, budget_bytes // max(len(active) - index, 1))
        budget_bytes -= share_bytes
        if share_bytes < trace.used_bytes:
            yield trace, share_bytes


def _free(trace: Trace, keep_bytes: int) -> None:
    length = trace.status.st_size - keep_bytes - HEAD_BYTES
    if length <= 0:
        return
    fallocate = ctypes.CDLL(None, use_errno=True).fallocate
    fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
    if fallocate(trace.descriptor, _PUNCH_HOLE_KEEP_SIZE, HEAD_BYTES, length):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    # Freeing counts as a write, which would make a finished file look alive.
    with suppress(PermissionError):
        os.utime(trace.descriptor, ns=(trace.status.st_atime_ns, trace.status.st_mtime_ns))


def _positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return value


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the folder that the collector tails")
    parser.add_argument("--node", help="on shared storage, touch only this host's files")
    parser.add_argument("--budget-mib", type=_positive, default=4096, help="default: 4096")
    parser.add_argument("--keep-days", type=_positive, default=7, help="default: 7")
    parser.add_argument("--every-s", type=_positive, help="repeat without end")
    flags = parser.parse_args()
    if not flags.folder.is_dir():
        parser.error(f"{flags.folder} is not a folder")
    while True:
        budget_bytes, keep_s = int(flags.budget_mib * 2**20), flags.keep_days * 86_400
        problems = trim(flags.folder, flags.node, budget_bytes, keep_s)
        for problem in problems:
            print(problem, file=sys.stderr)
        if flags.every_s is None:
            return 1 if problems else 0
        time.sleep(flags.every_s)


if __name__ == "__main__":
    sys.exit(main())
