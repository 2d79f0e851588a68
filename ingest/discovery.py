"""From the paths that a user names to the files under them."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from flopledger.sql.folder import MARKER_FILE

STDIN = Path("-")


def absolute(path: Path) -> str:
    if path == STDIN:
        return "stdin"
    return os.path.abspath(path).encode(errors="replace").decode()  # noqa: PTH100 (keeps links)


def find_files(paths: Iterable[Path]) -> list[Path]:
    """Each file once, in a stable order. What cannot be listed is kept, to be reported as such."""
    files: dict[str, Path] = {}
    for path in paths:
        for file in _walk(path, set()):
            files.setdefault(os.path.realpath(file), file)
    return list(files.values())


def matching_files(patterns: Iterable[str]) -> Iterator[Path]:
    for pattern in patterns:
        found = glob.iglob(os.path.expanduser(pattern), recursive=True)  # noqa: PTH111, PTH207
        yield from (Path(path).absolute() for path in found)


def _walk(path: Path, visited: set[Path]) -> Iterator[Path]:
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where permission is lacking)
        yield path
        return
    if path.resolve() in visited:
        return
    visited.add(path.resolve())
    try:
        children = sorted(path.iterdir())
    except OSError:
        yield path
        return
    if any(child.name == MARKER_FILE for child in children):
        return
    for child in children:
        # A pipe or socket met in a folder would block; one that is named is read.
        if not child.name.startswith(".") and not (child.is_fifo() or child.is_socket()):
            yield from _walk(child, visited)
