"""The keys by which a shelved job with logs or traces of its own is found again."""

from enum import StrEnum
from typing import NamedTuple

# With two jobs in a folder, neither is its only one. The rest tell nothing more.
JOBS_OF_A_FOLDER = 2


class Kind(StrEnum):
    """The values are stored."""

    NAME = "name"
    """Of a record, an event or a run of the SDK that is shelved with it."""
    STREAM = "stream"
    """Shelved with it. The range is the stream's id."""
    ID = "id"
    WORD = "word"
    """In the path of a log or a trace. Only a name asks for it: all jobs' paths share words."""
    FOLDER = "folder"
    FAULT = "fault"
    MACHINE = "machine"
    """A scheduler's name for a node, with the machine that was under it. The range is the time."""
    LOG = "log"
    TWIN = "twin"
    """What a log's name shares with that of its error stream."""
    MODEL = "model"
    """The range holds the steps at which a run of that model could resume it."""
    SETUP = "setup"
    """Of a run that died with no checkpoint, which the same setup would repeat."""


class Key(NamedTuple):
    """Two keys meet when the kind and the name are the same, and the ranges overlap."""

    kind: str
    name: str = ""
    low: int = 0
    high: int = 0
