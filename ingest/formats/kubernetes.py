"""Kubernetes' objects as JSON or YAML: `kubectl get`, the API's lists, and recorded watches."""

import re

from flopledger.core.frames import Frames
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.schedulers.documents import documents, json_start
from flopledger.ingest.schedulers.kubernetes_search import find_objects
from flopledger.ingest.schedulers.kubernetes_snapshot import Snapshot
from flopledger.ingest.source import Source, plain_line

_SIGNS = (
    ("apiVersion", "kind", "metadata"),
    ("apiVersion", "items"),
    ("metadata", "creationTimestamp", "spec"),
    ("status", "conditions", "lastTransitionTime"),
)
_YAML_LINE = re.compile(r"\s|- |---|#|```|[\w./\"-]+:(\s|$)|$")


def recognises(source: Source) -> bool:
    head = plain_line(source.head_text)
    if not (signs := [names for names in _SIGNS if all(name in head for name in names)]):
        return False
    is_json = json_start(head) is not None
    # A log can print its own pod.
    if not is_json and not all(map(_YAML_LINE.match, head.split("\n")[1:-1])):
        return False
    key = '"{}"\\s*:' if is_json else "(?m)^[ -]*{}:"
    return any(all(re.search(key.format(name), head) for name in names) for names in signs)


def read(reading: Reading) -> Frames:
    found = [one for document in documents(reading) for one in find_objects(document)]
    snapshot = Snapshot(found)
    for at, fault in sorted(snapshot.faults.items()):
        reading.skip(at + 1, fault, "object")
    reading.records += len(found) - len(snapshot.faults)
    reading.require_records("objects")
    for warning in snapshot.warnings:
        reading.warn(warning)
    frames = snapshot.frames()
    if not frames and not snapshot.warnings:
        reading.warn("no pod in it asks for a GPU, so it adds no job")
    return frames


FORMAT = Format("kubernetes", recognises, read)
