"""What the SDK costs a trainer. It needs only the SDK, so PyTorch's own Python can run it too:

    PYTHONPATH=sdk ~/.cache/flopledger-ci/torch/bin/python benchmarks/sdk_overhead.py

With PyTorch there, each 100 ms step also makes 100 collectives, which keeps the Flight Recorder's
ring full. Times are CPU time. Records go to a sink on loopback, in a process of its own.
"""

import argparse
import logging
import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from flopledger_sdk import Run

BATCH = np.zeros((4, 8192), np.int64)
STEP_S = 0.1


class Sink(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *ignored: Any) -> None:
        pass


def train(run: Run, steps: range, work: Callable[[], None] = lambda: None) -> None:
    for step, batch in zip(steps, run.watch(BATCH for _ in steps), strict=True):
        with run.step(step, tokens=batch.size):
            work()
            run.loss(2.5)


def in_the_training_thread() -> float:
    """Microseconds a step, in rounds short enough that no queue overflows."""
    rounds_us = []
    with Run("benchmark") as run:
        for first in range(0, 15_000, 3000):
            began_ns = time.thread_time_ns()
            train(run, range(first, first + 3000))
            rounds_us.append((time.thread_time_ns() - began_ns) / 3000 / 1e3)
            time.sleep(1)
    return median(rounds_us)


def collectives() -> Callable[[], None] | None:
    if not find_spec("torch"):
        return None
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    gradient = torch.ones(8)

    def call() -> None:
        for _ in range(100):
            dist.all_reduce(gradient)

    for _ in range(20):
        call()
    return call


def in_all(seconds: int, call: Callable[[], None] | None) -> float:
    """The CPU time of the SDK's threads and of its calls, as a share of the steps' time."""
    working_s = 0.0

    def work() -> None:
        nonlocal working_s
        began_s, ends_s = time.thread_time(), time.monotonic() + STEP_S
        if call:
            call()
        time.sleep(max(ends_s - time.monotonic(), 0))
        working_s += time.thread_time() - began_s

    def cpu_s() -> float:
        own = (t.ident for t in threading.enumerate() if t.name.startswith("flopledger"))
        threads_s = sum(time.clock_gettime(time.pthread_getcpuclockid(t)) for t in own if t)
        return threads_s + time.thread_time() - working_s

    with Run("benchmark") as run:
        train(run, range(40), work)
        before_s, began_s = cpu_s(), time.monotonic()
        train(run, range(40, 40 + round(seconds / STEP_S)), work)
        return (cpu_s() - before_s) / (time.monotonic() - began_s)


def memory_mib(steps: int) -> list[float]:
    """Resident memory after each tenth of the steps. The pace lets the queues fill."""
    with socket.create_server(("127.0.0.1", 0)) as closed:
        os.environ["FLOPLEDGER_ENDPOINT"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
    logging.getLogger("flopledger_sdk").disabled = True
    sizes = []
    with Run("benchmark") as run:
        for first in range(0, steps, steps // 100):
            train(run, range(first, first + steps // 100))
            time.sleep(0.3)
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            sizes.append(pages * os.sysconf("SC_PAGE_SIZE") / 2**20)
    return [max(sizes[at : at + 10]) for at in range(0, 100, 10)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=int, default=32, help="of 100 ms steps")
    parser.add_argument("--steps", type=int, default=1_000_000, help="with the endpoint dead")
    flags = parser.parse_args()
    with HTTPServer(("127.0.0.1", 0), Sink) as server:
        sink = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        sink.start()
        os.environ["FLOPLEDGER_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
    step_us = in_the_training_thread()
    print(
        f"In the training thread  {step_us:.1f} µs a step, {step_us / 1e6 / STEP_S:.4%} of 100 ms"
    )
    call = collectives()
    what = "with a full Flight Recorder" if call else "without PyTorch"
    print(f"In all threads          {in_all(flags.seconds, call):.2%} of a 100 ms step, {what}")
    sink.terminate()
    if flags.steps:
        sizes = memory_mib(flags.steps)
        print(f"Endpoint dead           {' '.join(f'{size:.0f}' for size in sizes)} MiB by tenths;")
        print(f"                        the last is {sizes[-1] / sizes[4]:.3f} of the fifth")


if __name__ == "__main__":
    main()
