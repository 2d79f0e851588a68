"""Find Kubernetes' objects in whatever they were saved in, and the time that they were saved."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from flopledger.ingest.schedulers.kubernetes_objects import Object, epoch_s

_MAX_DEPTH = 6
_TIME_KEYS = re.compile(
    r"creationTimestamp|(start|finish)edAt|(first|last)Timestamp|.*[a-z]Time|time"
)


class Found(NamedTuple):
    kind: str
    item: Object
    is_deleted: bool = False


def find_objects(value: Any, kind: str = "", depth: int = 0) -> Iterator[Found]:
    """In a List, a watch's `{type, object}`, or whatever else a recorder wrapped them in."""
    if depth > _MAX_DEPTH or not isinstance(value, dict | list):
        return
    if isinstance(value, list):
        for inner in value:
            yield from find_objects(inner, kind, depth + 1)
        return
    kind = str(value.get("kind") or kind)
    if "items" in value:
        # The API leaves the kind out of a PodList's items.
        yield from find_objects(value["items"], kind.removesuffix("List"), depth + 1)
    elif isinstance(value.get("metadata"), dict) or "status" in value:
        yield Found(kind or _kind_by_shape(value), value)
    else:
        for inner in value.values():
            for one in find_objects(inner, "", depth + 1):
                yield one._replace(is_deleted=one.is_deleted or value.get("type") == "DELETED")


def _kind_by_shape(item: Object) -> str:
    for kind, part, key in (("Pod", "spec", "containers"), ("Node", "status", "capacity")):
        if isinstance(item.get(part), dict) and key in item[part]:
            return kind
    return ""


def latest_s(found: list[Found]) -> int:
    """No object says when it was saved, but that was no earlier than anything that it tells of."""
    pending: list[Any] = [one.item.get(key) for one in found for key in ("metadata", "status")]
    pending += [one.item for one in found if one.kind == "Event"]
    times = set()
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        for key, inner in value.items() if isinstance(value, dict) else ():
            if isinstance(inner, dict | list) and key != "fieldsV1":
                pending.append(inner)
            elif isinstance(inner, str) and inner[:2] == "20" and _TIME_KEYS.fullmatch(str(key)):
                times.add(inner)
    for text in sorted(times, reverse=True):
        try:
            return epoch_s(text)
        except ValueError:
            continue
    return 0
