"""The places of a long history of pods, as Kubernetes and dcgm-exporter leave them in a store."""

from pathlib import Path

from fleet_year import NODES

from flopledger.core.facts import STREAMS
from flopledger.core.frames import S_PER_DAY, US_PER_S
from flopledger.sql.store import open_store

from otlp_bodies import GPUS_A_NODE

POD_DAYS = 3
_INSERT = f"""
INSERT INTO place_facts (stream, kind, name, host, pod, received, stay, start, end, gpu)
WITH toInt64(today()) - %(days)s + intDiv(number, {NODES}) AS day, day * {S_PER_DAY} AS from_s
SELECT 1, 'pod', concat('train-', toString(intDiv(day, {POD_DAYS})), '-', node) AS own,
    concat('gpu', leftPad(toString(number %% {NODES}), 4, '0') AS node), concat('ml/', own),
    toDateTime(from_s), %(rest)s
FROM numbers(%(days)s * {NODES}) WHERE %(which)s
"""
_TOLD = (
    f"from_s * {US_PER_S}, toDateTime(from_s), toDateTime(from_s + {POD_DAYS * S_PER_DAY - 5}), ''"
)
_SHOWN = (
    f"day, toDateTime(from_s), toDateTime(from_s + {S_PER_DAY - 10}), "
    f"concat('GPU-', hex(MD5(node)), toString(arrayJoin(range({GPUS_A_NODE}))))"
)


def add_pods(folder: Path, days: int) -> int:
    """Each node runs one after another. Gives their number."""
    with open_store(str(folder)) as store:
        stream = {"stream": 1, "path": "pods", "folder": "", "format": "events", "is_live": True}
        store.write_facts({}, STREAMS.from_rows([stream | {"imported": 1, "options": "{}"}]))
        for rest, which in ((_TOLD, f"day % {POD_DAYS} = 0"), (_SHOWN, "1")):
            store.command(_INSERT % {"days": days, "rest": rest, "which": which})
        return int(store.frame("SELECT uniqExact(pod) FROM place_facts WHERE pod != ''").item())
