"""One simulated GPU node in real time, for a collector to scrape and tail.

It runs one training job after another. In every second job, one rank is slow.
The write token for --endpoint is read from FLOPLEDGER_WRITE_TOKEN.
"""

import argparse
import itertools
import os
import shutil
import signal
import sys
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import polars as pl

from flopledger.simulator.cluster import Cluster
from flopledger.simulator.faults import Fault
from flopledger.simulator.files import FolderWriter
from flopledger.simulator.formats import dcgm, events
from flopledger.simulator.history import History, Records
from flopledger.simulator.job import Job
from flopledger.simulator.layout import Layout
from flopledger.simulator.lifecycle import simulate
from flopledger.simulator.otlp import Request, events_request
from flopledger.simulator.recording import Recording
from flopledger.simulator.run import Run
from flopledger.simulator.scheduler import Scheduler
from flopledger.simulator.sending import Sender, SendError, spans

_CLUSTER = Cluster(1, host_prefix="simulated-")
HOST = _CLUSTER.host_names[0]
SLOW_RANK = 5
_JOB = Job(Layout(tensor=2, data=4), step_s=2, queue_s=0, startup_s=10, teardown_s=2)
_RECORDING = Recording(("inspector", "trainer_log"))
_JOBS_KEPT = 4


class Node:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._scheduler = Scheduler(_CLUSTER)
        self._run: Run | None = None

    def page(self) -> str:
        attempts = self._run.attempts if self._run else []
        now_s = np.array([time.time()])
        return dcgm.page(dcgm.samples(self._scheduler, attempts, np.array([0]), now_s))

    def plan(self, job_id: int, steps: int, *, slow: bool, start_s: float) -> Run:
        faults = (Fault("slow_rank", 0.3, SLOW_RANK),) if slow else ()
        job = replace(
            _JOB, steps=steps, faults=faults, seed=job_id, job_id=job_id, submit_s=start_s
        )
        return simulate(job, Scheduler(_CLUSTER))

    def play(self, run: Run) -> None:
        """Writes each line when its time comes."""
        self._run, history = run, History.of(run)
        folder = self.folder / f"simulated-{run.job.job_id}"
        writer = FolderWriter(Records(history, _RECORDING), folder)
        for span in spans(history.start_s, history.end_s, longest_s=600, tick_s=1):
            writer.write(*span)

    def forget_old_jobs(self) -> None:
        for folder in sorted(self.folder.glob("simulated-" + "[0-9]" * 10))[:-_JOBS_KEPT]:
            shutil.rmtree(folder)


def exporter(node: Node, address: str, port: int) -> ThreadingHTTPServer:
    class Page(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(node.page().encode())

        def log_message(self, format: str, *args: object) -> None:
            pass

    server = ThreadingHTTPServer((address, port), Page)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write logs and traces")
    parser.add_argument("--endpoint", required=True, help="the service, for the jobs' allocations")
    parser.add_argument("--listen", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=9400)
    parser.add_argument("--steps", type=int, default=300, help="of each job, about 2 s each")
    parser.add_argument(
        "--head-start-s", type=float, default=120, help="how long ago the first job began"
    )
    flags = parser.parse_args()
    node = Node(flags.folder)
    exporter(node, flags.listen, flags.port)
    sender = Sender(flags.endpoint, os.environ.get("FLOPLEDGER_WRITE_TOKEN"))
    unsent: list[Request] = []

    def announce(rows: pl.DataFrame) -> None:
        """What the service does not take is sent again with the next event."""
        unsent.append(events_request(rows))
        try:
            sender.send(unsent)
            unsent.clear()
        except SendError as error:
            print(f"{len(unsent)} events are not sent yet: {error}", file=sys.stderr)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    start_s = time.time() - flags.head_start_s
    for slow in itertools.cycle((True, False)):
        run = node.plan(int(start_s), flags.steps, slow=slow, start_s=start_s)
        rows = events.of_scheduler(run)
        begun, ended = rows.head(-1), rows.tail(1)
        try:
            announce(begun)
            node.play(run)
        except BaseException:
            ended = ended.with_columns(time=time.time(), state=pl.lit("CANCELLED"))
            raise
        finally:
            # A job left without an end would look stalled for ever.
            announce(ended)
        node.forget_old_jobs()
        time.sleep(60)
        start_s = time.time()


if __name__ == "__main__":
    main()
