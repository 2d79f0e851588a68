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
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from flopledger.simulator.megatron_log import MegatronLog
from flopledger.simulator.nccl_files import write_inspector
from flopledger.simulator.ranks import GPUS_PER_HOST, Layout, Ranks
from flopledger.simulator.scheduler_events import SchedulerEvents

HOST = "simulated-01"
SLOW_RANK = 5
_SLOWNESS = 1.3
_BATCH = 16
_COMPUTE_S = 1.8
_JOBS_KEPT = 4


class Node:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.training = False

    def page(self) -> str:
        """As dcgm-exporter writes it."""
        values = {
            "DCGM_FI_DEV_GPU_UTIL": 100 if self.training else 0,
            "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": 0.48 if self.training else 0,
            "DCGM_FI_DEV_POWER_USAGE": 640 if self.training else 70,
            "DCGM_FI_DEV_SM_CLOCK": 1830 if self.training else 345,
        }
        lines = []
        for name, value in values.items():
            lines.append(f"# TYPE {name} gauge\n")
            lines += (
                f'{name}{{gpu="{gpu}",UUID="GPU-00000000-0000-0000-0000-{gpu:012}",'
                f'modelName="NVIDIA H100 80GB HBM3",Hostname="{HOST}"}} {value}\n'
                for gpu in range(GPUS_PER_HOST)
            )
        return "".join(lines)

    def run_job(self, job_id: int, steps: int, *, slow: bool, start_s: float) -> None:
        """Writes each step when its time comes."""
        folder = self.folder / f"simulated-{job_id}"
        traces = folder / f"nccl-inspector-{job_id}"
        traces.mkdir(parents=True)
        log = MegatronLog(_BATCH, steps)
        log.lines.append(f"A simulated job, {job_id}")
        log.launch(start_s, GPUS_PER_HOST)
        log.mark("before the start of training step", start_s)
        ranks = Ranks(Layout(tensor=2, replicas=4), start_s, _COMPUTE_S, seed=job_id % 2**16)
        ranks.work = lambda rank: _SLOWNESS if slow and rank == SLOW_RANK else 1.0
        self.training = True
        for step in range(1, steps + 1):
            began_s = ranks.now_s
            ranks.step()
            log.step(step, ranks.now_s, ranks.now_s - began_s, loss=2 + 9 / step**0.5)
            if step == steps:
                log.mark("after training is done", ranks.now_s)
            time.sleep(max(ranks.now_s - time.time(), 0))
            _append(folder / f"slurm-{job_id}.{HOST}.out", "\n".join(log.lines) + "\n")
            log.lines.clear()
            with tempfile.TemporaryDirectory() as new:
                first_pid = 1000 + job_id % 100_000 * GPUS_PER_HOST
                write_inspector(
                    Path(new), ranks.operations, first_pid=first_pid, hosts=lambda rank: HOST
                )
                for file in Path(new).iterdir():
                    _append(traces / file.name, file.read_text())
            ranks.operations.clear()
        self.training = False

    def forget_old_jobs(self) -> None:
        for folder in sorted(self.folder.glob("simulated-" + "[0-9]" * 10))[:-_JOBS_KEPT]:
            shutil.rmtree(folder)


def _append(path: Path, text: str) -> None:
    with path.open("a") as file:
        file.write(text)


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
    scheduler = SchedulerEvents(flags.endpoint, os.environ.get("FLOPLEDGER_WRITE_TOKEN"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    start_s = time.time() - flags.head_start_s
    for slow in itertools.cycle((True, False)):
        job_id, state = int(start_s), "CANCELLED"
        held = {"hosts": HOST, "gpus": GPUS_PER_HOST, "gpu_model": "H100", "team": "simulated"}
        try:
            scheduler.send(start_s, job=job_id, event="start", **held)
            node.run_job(job_id, flags.steps, slow=slow, start_s=start_s)
            state = "COMPLETED"
        finally:
            # A job left without an end would look stalled for ever.
            scheduler.send(time.time(), job=job_id, event="end", state=state)
        node.forget_old_jobs()
        time.sleep(60)
        start_s = time.time()


if __name__ == "__main__":
    main()
