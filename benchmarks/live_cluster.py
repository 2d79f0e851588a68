"""Run 16,384 GPUs live into `flopledger serve`, with a slow rank and a hang. Linux only.

Each node sends DCGM every 10 s, and the collectives of one minute in ten. Each job logs its steps.
"""

import json
import os
import signal
import socket
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import cluster_load
import numpy as np
import polars as pl
import urllib3
from cluster_load import GPUS_PER_HOST, SCRAPE_S, STEP_S, Load, Shape
from cluster_sender import Delivery, allow_connections, send, send_earlier
from prometheus_client.parser import text_string_to_metric_families

from flopledger.core.facts import GPU_SAMPLES
from flopledger.sql.store import open_store

from harness import FLOPLEDGER, HEADER, check, family, parser, peak_mb, row, used_cpu_s

HOSTS, INTERVAL_S = 2048, 15
_PAGE_S, _MEMORY_MB = 60, 8000
_DRAIN_S = 300
_POLL_S = 3
_GENERATION_S_PER_HOST = 0.012
_GENERATION_S_PER_HOST_SECOND = 1e-4
_GENERATION_S_PER_OLD_STEP, _READING_S_PER_OLD_STEP = 1e-4, 2e-4

Page = tuple[float, dict[str, str]]
"""When it came, and its labels."""


@dataclass
class Watch:
    """What the service's metrics and the kernel say of it as it runs."""

    pid: int
    url: str
    passes_s: dict[float, float] = field(default_factory=dict)
    """By when each ended."""
    metrics: dict[str, float] = field(default_factory=dict)
    peaks_mb: dict[int, float] = field(default_factory=dict)

    def look(self) -> None:
        with suppress(urllib3.exceptions.HTTPError):
            page = urllib3.request("GET", f"{self.url}/metrics", timeout=INTERVAL_S).data.decode()
            self.metrics = {
                " ".join(
                    [sample.name.removeprefix("flopledger_analysis_"), *sample.labels.values()]
                ): sample.value
                for family in text_string_to_metric_families(page)
                for sample in family.samples
            }
            ended_s = self.metrics["last_success_timestamp_seconds"]
            self.passes_s[ended_s] = self.metrics["last_duration_seconds"]
        for pid in family(self.pid):
            with suppress(OSError, IndexError):  # it has just ended
                self.peaks_mb[pid] = peak_mb(pid)

    def cpu_s(self) -> np.ndarray:
        """Of the process that receives and holds the engine, and of its children."""
        own_s, *others_s = map(used_cpu_s, family(self.pid))
        return np.array([own_s, sum(others_s)])


@contextmanager
def webhook(pages: list[Page]) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            firing = (alert for alert in message["alerts"] if alert["status"] == "firing")
            pages.extend((time.time(), alert["labels"]) for alert in firing)
            self.send_response(200)
            self.end_headers()

        def log_message(self, format: str, *args: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


@contextmanager
def service(store: Path, webhook_url: str) -> Iterator[Watch]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(4)]
        ports = [one.getsockname()[1] for one in held]
    names = ("otlp-http", "otlp-grpc", "sql", "dashboard")
    flags = [f"--{name}-port={port}" for name, port in zip(names, ports, strict=True)]
    flags += [f"--store={store}", f"--webhook={webhook_url}", f"--analysis-interval-s={INTERVAL_S}"]
    process = subprocess.Popen([FLOPLEDGER, "serve", *flags])
    try:
        url, deadline_s = f"http://127.0.0.1:{ports[0]}", time.time() + 120
        while not _is_ready(url):
            check(process.poll() is None and time.time() < deadline_s, "the service did not start")
            time.sleep(0.5)
        yield Watch(process.pid, url)
        process.send_signal(signal.SIGTERM)
        check(process.wait(_DRAIN_S) == 0, "the service did not stop in good order")
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        process.kill()


def _is_ready(url: str) -> bool:
    with suppress(urllib3.exceptions.HTTPError):
        return urllib3.request("GET", f"{url}/readyz", retries=False).status == 200
    return False


def _catches_up(url: str) -> bool:
    with suppress(urllib3.exceptions.HTTPError):
        reply = urllib3.request("POST", f"{url}/v1/analysis", json={}, timeout=_DRAIN_S)
        return reply.status == 200
    return False


def generated(path: Path, shape: Shape) -> Load:
    """The bodies bear the times at which they will be sent, so they must be ready by then."""
    hosts, length_s, old_steps = (
        shape.hosts,
        shape.length_s,
        len(shape.sizes) * shape.past_s / STEP_S,
    )
    needed_s = 5 + hosts * (_GENERATION_S_PER_HOST + _GENERATION_S_PER_HOST_SECOND * length_s)
    needed_s += old_steps * _GENERATION_S_PER_OLD_STEP
    while True:
        began_s = time.time()
        ready_s = began_s + needed_s + old_steps * _READING_S_PER_OLD_STEP
        load = cluster_load.generate(path, shape, *cluster_load.aligned_start(ready_s))
        took_s = time.time() - began_s
        if time.time() + old_steps * _READING_S_PER_OLD_STEP < load.start_s:
            print(
                f"{hosts * GPUS_PER_HOST:,} GPUs in {load.jobs} jobs for {length_s:.0f} s: "
                f"{sum(map(len, load.queues.values())):,} requests, {load.points:,} points, "
                f"{load.collectives:,} collective records ({cluster_load.WINDOW_S} s in every "
                f"{load.period_s}) and {load.steps:,} steps, generated in {took_s:.0f} s.\n",
                flush=True,
            )
            return load
        needed_s = 1.3 * took_s


def main() -> None:
    flags = parser(__doc__, repeats=1)
    flags.add_argument("--minutes", type=float, default=15, help="2.5 or more")
    flags.add_argument("--one-job", action="store_true", help="in place of a mix of 40")
    flags.add_argument("--past-hours", type=float, default=0, help="of steps in each job's log")
    flags.add_argument("--folder", type=Path, help="an empty one, to keep the store in")
    chosen = flags.parse_args()
    if chosen.minutes < 2.5:
        flags.error("--minutes must be 2.5 or more, to leave time for the page")
    allow_connections()
    hosts = max(round(HOSTS * chosen.scale), 2)
    shape = Shape(hosts, chosen.minutes * 60, chosen.one_job, chosen.past_hours * 3600)
    for repeat in range(chosen.repeats):
        with tempfile.TemporaryDirectory() as scratch:
            store = (chosen.folder or Path(scratch)) / f"store-{repeat}"
            measure(store, Path(scratch, "bodies"), shape)


def measure(store: Path, bodies: Path, shape: Shape) -> None:
    pages: list[Page] = []
    with webhook(pages) as url, service(store, url) as watch:
        load, port = generated(bodies, shape), int(watch.url.rpartition(":")[2])
        check(not send_earlier(load, port).refusals, "the logs of the past were refused")
        time.sleep(max(load.start_s - time.time(), 0))
        cpu_s, own_cpu_s, is_over = watch.cpu_s(), time.process_time(), threading.Event()

        def keep_looking() -> None:
            while not is_over.wait(_POLL_S):
                watch.look()

        looking = threading.Thread(target=keep_looking)
        looking.start()
        try:
            delivery = send(load, port, load.start_s + shape.length_s + _DRAIN_S)
        finally:
            is_over.set()
            looking.join()
        watch.look()
        wall_s = time.time() - load.start_s
        receiving, analysing = (watch.cpu_s() - cpu_s) / wall_s
        sending = (time.process_time() - own_cpu_s) / wall_s
        # From here on the nodes are silent, and may rightly be paged for that.
        pages = list(pages)
        has_caught_up = _catches_up(watch.url)
    print(HEADER)
    report_backlog(delivery, load)
    report_passes(watch, load, wall_s)
    total_mb = sum(watch.peaks_mb.values())
    row(
        "Live: the service",
        f"{receiving + analysing:.2f} cores of {len(os.sched_getaffinity(0))}",
        peak_mb=total_mb,
        baseline=f"the senders took {sending:.2f} cores",
        result=f"{receiving:.2f} for the receiver and the engine, {analysing:.2f} for the analysis",
        target="under 8 GB",
        is_met=total_mb < _MEMORY_MB,
    )
    report_page(pages, load)
    check(has_caught_up, "the analysis did not catch up")
    check_store(store, load)
    check(not delivery.refusals, f"{len(delivery.refusals)} replies like {delivery.refusals[:1]}")
    check_pages(pages, load)


def report_backlog(delivery: Delivery, load: Load) -> None:
    """There is none while each request is answered before its node's next scrape."""
    lags_s = np.array([lag_s for _, lag_s in sorted(delivery.acknowledged)])
    unsent = sum(map(len, load.queues.values())) - len(lags_s)
    median_s, high_s, worst_s = np.quantile(lags_s, [0.5, 0.99, 1])
    row(
        "Live: from a request's being due to its acknowledgement",
        f"median {median_s:.2f} s, 99% within {high_s:.2f} s, worst {worst_s:.2f} s",
        result=f"{_thirds(lags_s.tolist())}; {delivery.retries:,} retries, {unsent:,} unsent",
        target=f"no backlog: all within {SCRAPE_S} s",
        is_met=bool(worst_s < SCRAPE_S) and not unsent,
    )


def report_passes(watch: Watch, load: Load, wall_s: float) -> None:
    passes_s = [took_s for at_s, took_s in watch.passes_s.items() if at_s - took_s > load.start_s]
    check(len(passes_s) >= 3, f"only {len(passes_s)} analysis passes ended")
    row(
        f"Live: {len(passes_s)} analysis passes",
        f"median {statistics.median(passes_s):.2f} s, worst {max(passes_s):.2f} s",
        result=_thirds(passes_s),
        target=f"each inside its {INTERVAL_S} s",
        is_met=max(passes_s) < INTERVAL_S,
    )
    busy_s = {of: watch.metrics[f"summary_seconds_total {of}"] for of in ("samples", "collectives")}
    row(
        "Live: summaries, on two threads beside the passes",
        ", ".join(f"{of} {own_s:.0f} s" for of, own_s in busy_s.items()),
        result=f"the busier at work for {max(busy_s.values()) / wall_s:.0%} of the time",
    )
    check(not watch.metrics["failures_total"], "an analysis failed")


def _thirds(values_s: Sequence[float]) -> str:
    count = len(values_s) // 3
    first_s, last_s = statistics.median(values_s[:count]), statistics.median(values_s[-count:])
    return f"median {first_s:.2f} s in the first third, {last_s:.2f} s in the last"


def report_page(pages: list[Page], load: Load) -> None:
    job_id, stopped_s = load.hung
    waits_s = [at_s - stopped_s for at_s, labels in pages if _is_stall_of(job_id, labels)]
    row(
        "Live: from a hung job's last step to its page",
        f"{waits_s[0]:.1f} s" if waits_s else "no page",
        baseline="the rule itself waits 30 s",
        target=f"within {_PAGE_S} s",
        is_met=bool(waits_s) and 0 < waits_s[0] < _PAGE_S,
    )


def _is_stall_of(job_id: str, labels: dict[str, str]) -> bool:
    return (labels["alertname"], labels.get("job_id")) == ("JobStalled", job_id)


def check_pages(pages: list[Page], load: Load) -> None:
    """The slow GPU is hot, so its node may be paged too."""
    job_id, _, host = load.slow
    for at_s, labels in pages:
        is_hang = _is_stall_of(load.hung[0], labels) and at_s > load.hung[1]
        is_slow = (labels["alertname"], labels.get("job_id")) == ("Straggler", job_id)
        check(is_hang or is_slow or labels.get("host") == host, f"a page for {labels}")
    check(any(_is_stall_of(load.hung[0], labels) for _, labels in pages), "the hang was not paged")


def check_store(folder: Path, load: Load) -> None:
    values = " + ".join(
        f"count({n})" for n, kind in GPU_SAMPLES.columns.items() if kind == pl.Float64
    )
    counts = {
        "points": (f"SELECT {values} FROM gpu_samples FINAL", load.points),
        "collective records": ("SELECT count() FROM collectives FINAL", load.collectives),
        "steps": ("SELECT sum(steps) FROM jobs", load.steps),
        "jobs": ("SELECT count() FROM jobs", load.jobs),
    }
    with open_store(str(folder)) as store:
        sizes = store.frame(
            "SELECT table, sum(bytes_on_disk) / 1e6 FROM system.parts WHERE active GROUP BY table"
        )
        stored = {name: store.frame(sql).item() for name, (sql, _) in counts.items()}
        blamed: list[tuple[Any, ...]] = store.frame(
            "SELECT job_id, kind, ranks, hosts FROM findings "
            "WHERE notEmpty(ranks) OR notEmpty(hosts)"
        ).rows()
    sizes_mb = dict(sizes.iter_rows())
    row(
        "Live: on disk, in the parts in use",
        f"{sum(sizes_mb.values()):,.0f} MB",
        result=f"{sizes_mb['gpu_samples'] * 1e6 / load.points:.2f} bytes a point, "
        f"{sizes_mb['collectives'] * 1e6 / load.collectives:.1f} a collective record",
    )
    for name, (_, sent) in counts.items():
        check(stored[name] == sent, f"{stored[name]:,} {name} are stored, of {sent:,}")
    job_id, rank, host = load.slow
    check((job_id, "slow_rank", [rank], [host]) in blamed, f"rank {rank} is not among {blamed}")
    others = [one for one in blamed if one[3] != [host] or one[2] not in ([], [rank])]
    check(not others, f"others are blamed: {others}")


if __name__ == "__main__":
    main()
