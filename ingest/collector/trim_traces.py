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
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

HEAD_BYTES = 4096
# A file this quiet belongs to a process that has ended, and has long been read.
QUIET_S = 600
# A trimmed file still holds its first block, and parts of others.
_SLACK_BYTES = 4 * HEAD_BYTES
_PUNCH_HOLE_KEEP_SIZE = 0x03
_FOLDER_PREFIX = "nccl-inspector-"


class Trace(NamedTuple):
    path: Path
    folder_fd: int
    """Open only until the walk leaves that folder."""
    status: os.stat_result

    @property
    def used_bytes(self) -> int:
        return min(self.status.st_blocks * 512, self.status.st_size)


def trim(folder: Path, host: str | None, budget_bytes: int, keep_s: float) -> list[str]:
    """One pass. Returns what could not be done; the other files are trimmed all the same."""
    now_s = time.time()
    oldest_s = now_s - keep_s
    kept = [trace for trace in _traces(folder, host) if trace.status.st_mtime >= oldest_s]
    shares_bytes = dict(_shares(kept, budget_bytes, now_s))
    problems = []
    for trace in _traces(folder, host):
        try:
            if trace.status.st_mtime < oldest_s:
                os.unlink(trace.path.name, dir_fd=trace.folder_fd)
            elif trace.path in shares_bytes:
                _free(trace, shares_bytes[trace.path])
        except FileNotFoundError:
            continue
        except OSError as error:
            problems.append(f"cannot trim {str(trace.path)!r}: {error.strerror}")
    _delete_empty_folders(folder, oldest_s)
    return problems


def _traces(folder: Path, host: str | None) -> Iterator[Trace]:
    pattern = re.compile((re.escape(host) + r"(\..+)?" if host else ".+") + r"-pid\d+\.log")
    # Users own these folders and this may run as root, so no link is followed.
    for parent, _, names, parent_fd in os.fwalk(folder.resolve()):
        for name in filter(pattern.fullmatch, names):
            try:
                status = os.stat(name, dir_fd=parent_fd, follow_symlinks=False)
            except OSError:
                continue
            if stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
                yield Trace(Path(parent, name), parent_fd, status)


def _delete_empty_folders(folder: Path, oldest_s: float) -> None:
    for _, names, _, parent_fd in os.fwalk(folder.resolve()):
        for name in (name for name in names if name.startswith(_FOLDER_PREFIX)):
            with suppress(OSError):  # It is not empty.
                if os.stat(name, dir_fd=parent_fd).st_mtime < oldest_s:
                    os.rmdir(name, dir_fd=parent_fd)


def _shares(traces: list[Trace], budget_bytes: int, now_s: float) -> Iterator[tuple[Path, int]]:
    """Files being written share the budget evenly; quiet ones get the rest, newest first."""
    active = [trace for trace in traces if now_s - trace.status.st_mtime < QUIET_S]
    quiet = [trace for trace in traces if now_s - trace.status.st_mtime >= QUIET_S]
    active.sort(key=lambda trace: trace.used_bytes)
    quiet.sort(key=lambda trace: -trace.status.st_mtime)
    for index, trace in enumerate(active + quiet):
        share_bytes = min(trace.used_bytes, budget_bytes // max(len(active) - index, 1))
        budget_bytes -= share_bytes
        if share_bytes + _SLACK_BYTES < trace.used_bytes:
            yield trace.path, share_bytes


def _free(trace: Trace, keep_bytes: int) -> None:
    fallocate = ctypes.CDLL(None, use_errno=True).fallocate
    fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
    flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    descriptor = os.open(trace.path.name, flags, dir_fd=trace.folder_fd)
    try:
        status = os.fstat(descriptor)
        length = status.st_size - keep_bytes - HEAD_BYTES
        if length <= 0 or not os.path.samestat(status, trace.status):
            return
        if fallocate(descriptor, _PUNCH_HOLE_KEEP_SIZE, HEAD_BYTES, length):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        # Freeing counts as a write, which would make a finished file look alive.
        with suppress(PermissionError):
            os.utime(descriptor, ns=(status.st_atime_ns, status.st_mtime_ns))
    finally:
        os.close(descriptor)


def _positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return value


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the folder that the collector tails")
    parser.add_argument("--host", help="on shared storage, touch only this host's files")
    parser.add_argument("--budget-mib", type=_positive, default=4096, help="default: 4096")
    parser.add_argument("--keep-days", type=_positive, default=7, help="default: 7")
    parser.add_argument("--every-s", type=_positive, help="repeat without end")
    flags = parser.parse_args()
    if not flags.folder.is_dir():
        parser.error(f"{flags.folder} is not a folder")
    while True:
        budget_bytes, keep_s = int(flags.budget_mib * 2**20), flags.keep_days * 86_400
        problems = trim(flags.folder, flags.host, budget_bytes, keep_s)
        for problem in problems:
            print(problem, file=sys.stderr)
        if flags.every_s is None:
            return 1 if problems else 0
        time.sleep(flags.every_s)


if __name__ == "__main__":
    sys.exit(main())
