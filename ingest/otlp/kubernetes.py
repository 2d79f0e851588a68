"""Objects that the collector's k8sobjects receiver forwards. A replay gives the same rows again."""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from flopledger.ingest.otlp.batch import Batch, Tally
from flopledger.ingest.otlp.wire import LogRecord, plain_value
from flopledger.ingest.parsing.times import LATEST_US
from flopledger.ingest.schedulers.kubernetes_search import Found, find_objects
from flopledger.ingest.schedulers.kubernetes_snapshot import Snapshot


def is_object(record: LogRecord, attributes: Mapping[str, Any]) -> bool:
    return "k8s.resource.name" in attributes and record.body.HasField("kvlist_value")


def add_objects(
    batch: Batch, tally: Tally, records: list[tuple[LogRecord, dict[str, Any]]]
) -> None:
    """The body is the object, with the watch's `event.type` beside it, or is `{type, object}`."""
    by_moment: dict[tuple[str, int], list[Found]] = defaultdict(list)
    for record, attributes in records:
        seen_ns = record.observed_ns
        seen_s = seen_ns // 10**9 if 10**9 < seen_ns < LATEST_US * 1000 else int(time.time())
        is_deleted = attributes.get("event.type") == "DELETED"
        by_moment[str(attributes.get("k8s.cluster.name") or ""), seen_s] += [
            one._replace(is_deleted=one.is_deleted or is_deleted)
            for one in find_objects(plain_value(record.body))
        ]
    for (cluster, seen_s), found in by_moment.items():
        snapshot = Snapshot(found, cluster, seen_s)
        for fault in snapshot.faults.values():
            tally.reject("bad_event", fault)
        for table, frame in snapshot.frames().items():
            batch.add(table, frame, batch.stream("kubernetes", ""))
