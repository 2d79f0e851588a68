"""Where the processor time of a live cluster goes: the same load, replayed one part at a time.

There is no HTTP, no alerting and no waiting, so a busy machine changes the figures little.
"""

import gzip
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import cluster_load
from cluster_load import COLLECTIVES, GPUS_PER_HOST, LOGS, METRICS, Load, Shape
from live_cluster import HOSTS, INTERVAL_S, check_store
from prometheus_client import CollectorRegistry

from flopledger.app.analysis.analyst import Analyst
from flopledger.app.analysis.redoing import Pace
from flopledger.app.analysis.summariser import Summariser
from flopledger.ingest.formats import FORMATS
from flopledger.ingest.otlp.committer import Committer
from flopledger.ingest.otlp.receiver import Receiver
from flopledger.sql.connection import another_client
from flopledger.sql.store import Store, open_store

from harness import HEADER, check, parser, row

_PERIOD_S = 600
_RECEIVING = {
    METRICS: "receiving DCGM",
    LOGS: "receiving steps",
    COLLECTIVES: "receiving collectives",
}


def replay(load: Load, length_s: float, folder: str) -> dict[str, list[float]]:
    """By part, its CPU seconds in each interval."""
    bodies, spent_s = load.path.read_bytes(), defaultdict(list)
    due = defaultdict(list)
    for (_, queue), requests in load.queues.items():
        for due_s, offset, size in requests:
            due[(due_s - load.start_s) // INTERVAL_S, queue].append(slice(offset, offset + size))
    with (
        open_store(folder, create=True) as store,
        closing(Committer(Store(another_client(folder)))) as committer,
    ):
        trainers = [one for one in FORMATS if one.parse_line]
        receiver = Receiver(
            committer, CollectorRegistry(), token=None, trainers=trainers, zone=None
        )
        summariser = Summariser(store, clock=time.process_time)
        analyst = Analyst(store, summariser=summariser)
        for interval in range(int(length_s // INTERVAL_S) + 1):
            for queue, part in _RECEIVING.items():
                began_s, signal = time.process_time(), receiver.signals[queue != METRICS]
                unpacked = (gzip.decompress(bodies[one]) for one in due[interval, queue])
                for exported in [receiver.export(signal, body) for body in unpacked]:
                    check(not exported.result().rejected, "a record was left out")
                spent_s[part].append(time.process_time() - began_s)
            began_s, before_s = time.process_time(), dict(summariser.busy_s)
            now_us = round((load.start_s + (interval + 1) * INTERVAL_S) * 1e6)
            outcome = analyst.run_pass(now_us, Pace(time.monotonic() + _PERIOD_S))
            check(not outcome.failed, f"an analysis failed: {outcome.failed}")
            beside_s = {lane: own_s - before_s[lane] for lane, own_s in summariser.busy_s.items()}
            spent_s["passes"].append(time.process_time() - began_s - sum(beside_s.values()))
            for lane, own_s in beside_s.items():
                spent_s[f"summaries of {lane}"].append(own_s)
        receiver.close()
    return spent_s


def main() -> None:
    flags = parser(__doc__, repeats=1)
    flags.add_argument("--minutes", type=float, default=10, help="from 2.5 to 10")
    chosen = flags.parse_args()
    if not 2.5 <= chosen.minutes <= _PERIOD_S / 60:
        flags.error("--minutes must be from 2.5 to 10, to hold one sampled window")
    shape = Shape(max(round(HOSTS * chosen.scale), 2), chosen.minutes * 60, False, 0)
    gpus = shape.hosts * GPUS_PER_HOST
    start_s = (int(time.time()) // _PERIOD_S - 2) * _PERIOD_S - cluster_load.FIRST_WINDOW_S
    print(HEADER)
    for _ in range(chosen.repeats):
        with tempfile.TemporaryDirectory() as scratch:
            load = cluster_load.generate(Path(scratch, "bodies"), shape, start_s, _PERIOD_S)
            for part, own_s in replay(load, shape.length_s, f"{scratch}/store").items():
                # The one window's collectives are those of a whole period.
                cores = sum(own_s) / (_PERIOD_S if "collectives" in part else shape.length_s)
                row(
                    f"Live, {gpus:,} GPUs: {part}",
                    f"{cores:.3f} cores, or {cores * 10_000 / gpus:.3f} for 10,000 GPUs",
                    result=f"CPU in {INTERVAL_S} s: median {statistics.median(own_s):.2f} s, "
                    f"worst {max(own_s):.2f} s",
                )
            check_store(Path(scratch, "store"), load)


if __name__ == "__main__":
    main()
