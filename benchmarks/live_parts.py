"""Where the processor time of a live cluster goes: the same load, replayed one part at a time.

There is no HTTP, no alerting and no waiting, so a busy machine changes the figures little.
"""

import gzip
import os
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from functools import partial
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
from flopledger.ingest.otlp.receiver import MAX_REQUESTS, Receiver
from flopledger.sql.connection import another_client
from flopledger.sql.store import Store, open_store

from harness import HEADER, Cost, check, growth, parser, peak_mb, row

_PERIOD_S = 600
_RECEIVING = {
    METRICS: "receiving DCGM",
    LOGS: "receiving steps",
    COLLECTIVES: "receiving collectives",
}


def replay(load: Load, length_s: float, folder: str) -> dict[str, list[float]]:
    """By part, its CPU seconds in each interval."""
    spent_s, due = defaultdict(list), defaultdict(list)
    for (_, queue), requests in load.queues.items():
        for due_s, offset, size in requests:
            due[(due_s - load.start_s) // INTERVAL_S, queue].append((size, offset))
    with (
        load.path.open("rb") as bodies,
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
                own = due[interval, queue]
                # The service turns away what is over this many, and senders bring it again.
                for at in range(0, len(own), MAX_REQUESTS):
                    some = (os.pread(bodies.fileno(), *one) for one in own[at : at + MAX_REQUESTS])
                    unpacked = map(gzip.decompress, some)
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


def measured(minutes: float, scale: float) -> tuple[Shape, dict[str, list[float]]]:
    shape = Shape(max(round(HOSTS * scale), 2), minutes * 60, False, 0)
    start_s = (int(time.time()) // _PERIOD_S - 2) * _PERIOD_S - cluster_load.FIRST_WINDOW_S
    with tempfile.TemporaryDirectory() as scratch:
        load = cluster_load.generate(Path(scratch, "bodies"), shape, start_s, _PERIOD_S)
        Path("/proc/self/clear_refs").write_text("5")  # the generator's peak memory is not ours
        spent_s = replay(load, shape.length_s, f"{scratch}/store")
        check_store(Path(scratch, "store"), load)
    return shape, spent_s


def costs_at(minutes: float, scale: float) -> dict[str, Cost]:
    """The parts take turns in one process, so each has its CPU as its time, and all one peak."""
    _, spent_s = measured(minutes, scale)
    totals_s = {part: sum(own_s) for part, own_s in spent_s.items()}
    totals_s["all"] = sum(totals_s.values())
    return {f"Live: {part}": Cost(s, s, peak_mb(os.getpid())) for part, s in totals_s.items()}


def main() -> None:
    flags = parser(__doc__, repeats=1, has_growth=True)
    flags.add_argument("--minutes", type=float, default=10, help="from 2.5 to 10")
    chosen = flags.parse_args()
    if not 2.5 <= chosen.minutes <= _PERIOD_S / 60:
        flags.error("--minutes must be from 2.5 to 10, to hold one sampled window")
    if chosen.growth:
        growth(partial(costs_at, chosen.minutes), chosen.scale)
        return
    print(HEADER)
    for _ in range(chosen.repeats):
        shape, spent_s = measured(chosen.minutes, chosen.scale)
        gpus = shape.hosts * GPUS_PER_HOST
        for part, own_s in spent_s.items():
            # The one window's collectives are those of a whole period.
            cores = sum(own_s) / (_PERIOD_S if "collectives" in part else shape.length_s)
            row(
                f"Live, {gpus:,} GPUs: {part}",
                f"{cores:.3f} cores, or {cores * 10_000 / gpus:.3f} for 10,000 GPUs",
                result=f"CPU in {INTERVAL_S} s: median {statistics.median(own_s):.2f} s, "
                f"worst {max(own_s):.2f} s",
            )


if __name__ == "__main__":
    main()
