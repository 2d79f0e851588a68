"""`flopledger serve` on a store with a year of finished jobs: its passes, its start and its pages.

The jobs are imported from sacct, with contracts and outages. Their ledgers are then cut into the
periods that a trainer's log would give, and one in twenty gets a finding, so that the pages have
as much to read as they would there. The pages' code runs here and queries the service's SQL port.
"""

import math
import random
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from fleet_year import NODES, YEAR_S, Truth, write_year
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from pod_history import add_pods

from flopledger.app.analysis.analyst import Analyst
from flopledger.app.doctor import check_sources
from flopledger.core.errors import StoreError
from flopledger.core.frames import ID, INT, TIME
from flopledger.core.results import FINDINGS, LEDGER, LEDGER_PERIODS
from flopledger.dashboards.blocks import Columns
from flopledger.dashboards.sections import (
    capacity,
    cost,
    fleet,
    job,
    job_list,
    nodes,
    reliability,
    sources,
)
from flopledger.dashboards.views import Views
from flopledger.dashboards.window import Window
from flopledger.ingest.otlp.batch import Group
from flopledger.ingest.otlp.committer import Committer
from flopledger.ingest.otlp.logs import add_logs
from flopledger.ingest.remote import RemoteFacts
from flopledger.sql.connection import connect
from flopledger.sql.store import Store, open_store

from harness import FLOPLEDGER, HEADER, Cost, Runs, check, parser, row, run
from otlp_bodies import FIELDS, GPUS_A_NODE, Node, attributes, launch, packed
from receivers import Server, ours

JOBS, FEW_JOBS, JOBS_WITH_STEPS, PASSES = 100_000, 100, 1000, 9
TRACED_JOBS, TRACED_NODES, TRACED_FROM_S = 100, 128, 1_750_000_000
SCRAPED_NODES, SCRAPE_S, ROLLED_UP_GPUS = 256, 10, 256
TARGET_S, IDLE_CPU_S = 1, 0.15
ROLES = "receiver,analysis,sql,alerts"
PERIODS = (
    *(("startup", 0.03), ("productive", 0.31), ("checkpoint", 0.01), ("productive", 0.32)),
    *(("checkpoint", 0.02), ("productive", 0.22), ("lost_work", 0.05), ("stall", 0.04)),
)


class Passes(NamedTuple):
    start_s: float
    first_s: float
    reviewed_s: float
    runs: Runs
    peak_mb: float


class TimedStore(Store):
    waited_s = 0.0

    def frame(self, sql: str, parameters: Mapping[str, Any] | None = None) -> pl.DataFrame:
        began_s = time.perf_counter()
        found = super().frame(sql, parameters)
        self.waited_s += time.perf_counter() - began_s
        return found


def build(folder: Path, jobs: int) -> Truth:
    files, now_s, chance = folder.with_suffix(".files"), round(time.time()), random.Random(2)
    files.mkdir()
    truth = write_year(files / "sacct.txt", now_s, jobs=jobs, is_bare=False)
    began = datetime.fromtimestamp(now_s - YEAR_S, UTC)
    (files / "contracts.csv").write_text(
        "provider,cluster,gpu_model,start,gpus,gpus_per_node,price\n"
        f"east,alpha,H100,{began:%F},16384,8,2\n"
    )
    with (files / "outages.csv").open("w") as file:
        print("job,time,event,cluster,hosts,reason", file=file)
        for _ in range(jobs // 50):
            host, down_s = f"gpu{chance.randrange(NODES):04}", now_s - chance.randrange(YEAR_S)
            for event, at_s in (("node_down", down_s - 9000), ("node_up", down_s)):
                print(f",{at_s},{event},alpha,{host},not responding", file=file)
    run(FLOPLEDGER, "import", files, "--tz", "UTC", "--store", folder)
    with open_store(str(folder)) as store:
        _cut_ledgers(store)
        store.command(
            "ALTER TABLE result_jobs UPDATE mfu = 0.4, mfu_source = 'steps', "
            "energy_kwh = gpu_hours * 0.6 WHERE 1 SETTINGS mutations_sync = 1"
        )
        store.command(
            f"INSERT INTO gpu_rollups SELECT toString(number % {ROLLED_UP_GPUS}), toStartOfHour("
            f"now()) - intDiv(number, {ROLLED_UP_GPUS}) * 3600, 360, 90, 0.4, 600, 1900, 70 "
            f"FROM numbers({ROLLED_UP_GPUS * YEAR_S // 3600})"
        )
    return truth


def _cut_ledgers(store: Store) -> None:
    whole = store.frame("SELECT * FROM result_ledger_periods")
    for table in (LEDGER, LEDGER_PERIODS):
        store.command(f"TRUNCATE TABLE result_{table.name}")
    start_us, reached = pl.col("start").cast(INT), 0.0
    lasted_us = pl.col("end").cast(INT) - start_us
    for entry, share in PERIODS:
        part = whole.with_columns(
            pl.col("gpu_seconds", "cost") * share,
            entry=pl.lit(entry),
            charged_to=pl.lit(None if entry == "productive" else "user", pl.String),
            start=(start_us + (lasted_us * reached).cast(INT)).cast(TIME),
            end=(start_us + (lasted_us * (reached := reached + share)).cast(INT)).cast(TIME),
        )
        for table in (LEDGER, LEDGER_PERIODS):
            store.insert(f"result_{table.name}", part.select("run", *table.columns))
    slow = whole.gather_every(20).with_columns(
        kind=pl.lit("slow_rank"),
        summary=pl.lit("Rank 3 is slow."),
        hosts=pl.concat_list(pl.format("gpu{}", pl.row_index() % 1000 + 1000)),
        cost_gpu_hours=pl.col("gpu_seconds") / 36_000,
        finding_id="job_id",
        attempt=None,
    )
    store.insert("result_findings", FINDINGS.conform(slow).with_columns(slow["run"].cast(ID)))


def add_jobs_with_steps(folder: Path, jobs: int) -> None:
    with (path := folder.with_suffix(".csv")).open("w") as file:
        print("job,time,event,gpus,hosts,step,duration_s,state", file=file)
        for number in range(jobs):
            name, start_s = f"trained-{number}", round(time.time()) - 7200 - number * 600
            print(f"{name},{start_s},start,8,gpu{number % NODES:04},,,", file=file)
            for step in range(1, 21):
                print(f"{name},{start_s + 10 * step},step,,,{step},10,", file=file)
            print(f"{name},{start_s + 210},end,,,,,COMPLETED", file=file)
    run(FLOPLEDGER, "import", path, "--store", folder)


def add_traced_jobs(folder: Path, jobs: int) -> None:
    """They come live, with a stream for each rank, and are analysed a few at a time."""
    hosts = f"gpu-node-[00000-{TRACED_NODES - 1:05}]"
    with open_store(str(folder)) as store, closing(Committer(store)) as committer:
        analyst = Analyst(store)
        for number in range(jobs):
            start_s = TRACED_FROM_S + number * 600
            bodies = [_events(f"traced-{number}", hosts, TRACED_NODES * GPUS_A_NODE, start_s)]
            bodies += launch(TRACED_NODES, f"traced-{number}", start_s + 10)
            add_logs(group := Group.of(len(bodies)), bodies, (), None)
            committer.submit(group.finished()).result()
            if number % 10 == 9 or number == jobs - 1:
                check(not analyst.run_pass().failed, "the analysis of a traced job failed")
        # A start follows the last minute's changes again, and a real history is older than that.
        store.command("TRUNCATE TABLE changes")
        ranks = store.frame("SELECT sum(ranks) FROM jobs WHERE job_id LIKE 'traced-%'").item()
        check(ranks == jobs * TRACED_NODES * GPUS_A_NODE, f"the traced jobs have {ranks} ranks")


def one_job(name: str) -> bytes:
    return packed(_events(name, "gpu0001", 8, time.time() - 60))


def _events(name: str, hosts: str, gpus: int, start_s: float) -> bytes:
    request = ExportLogsServiceRequest()
    records = request.resource_logs.add().scope_logs.add().log_records
    for event, at_s, more in (("start", 0, {"gpus": gpus}), ("end", 60, {"state": "COMPLETED"})):
        told = {"job": name, "event": event, "time": start_s + at_s, "hosts": hosts}
        named = {f"flopledger.{key}": value for key, value in (told | more).items()}
        records.add().attributes.extend(attributes(named))
    return request.SerializeToString()


def passes(folder: Path, jobs: int) -> Passes:
    """From asking for a pass until it and the alert rules after it are done."""
    began_s = time.perf_counter()
    with ours(folder, "--analysis-interval-s=3600", roles=ROLES) as server:
        start_s, remote = time.perf_counter() - began_s, _remote(server)
        remote.await_analysis()
        first_s, costs = time.perf_counter() - began_s, []
        await_review(server)
        reviewed_s = time.perf_counter() - began_s - 1
        for number in range(PASSES):
            server.send("logs", [one_job(f"new-{jobs}-{number}")], 1)
            began_s, used_s = time.perf_counter(), server.cpu_s()
            remote.await_analysis()
            costs.append(Cost(time.perf_counter() - began_s, server.cpu_s() - used_s, 0))
        (found,) = server.sql("SELECT count() FROM jobs")
        check(int(found) == jobs + PASSES, f"the store has {found} jobs")
        return Passes(start_s, first_s, reviewed_s, Runs(costs), server.peak_mb())


def show_passes(after: str, later: Passes, few: Passes) -> None:
    row(
        f"A pass and its alerts for one new job, after {after}",
        later.runs,
        peak_mb=later.peak_mb,
        baseline=f"{few.runs} after {FEW_JOBS} from sacct",
        result=f"{(ratio := later.runs.wall_s / few.runs.wall_s):.2f} times",
        target="about the same (1.5 times)",
        is_met=ratio < 1.5,
    )


def await_review(server: Server) -> None:
    """A long history is reviewed beside the passes, at the start and then each quarter hour."""
    for _ in range(300):
        used_s = server.cpu_s()
        time.sleep(1)
        if server.cpu_s() - used_s < IDLE_CPU_S:
            return
    check(False, "the service never came to rest")


def _remote(server: Server) -> RemoteFacts:
    return RemoteFacts(f"http://127.0.0.1:{server.port}")


@contextmanager
def ingest(server: Server) -> Iterator[None]:
    scraped = [Node(number, list(FIELDS)) for number in range(SCRAPED_NODES)]
    values, stop = np.zeros((len(FIELDS), GPUS_A_NODE)), threading.Event()

    def send() -> None:
        while not stop.is_set():
            bodies = [packed(node.scrape(time.time_ns(), values)) for node in scraped]
            server.send("metrics", bodies, 64, len(bodies) / SCRAPE_S)
            server.send("logs", [one_job(f"during-{time.time_ns()}")], 1)

    sender = threading.Thread(target=send)
    sender.start()
    try:
        time.sleep(2)
        yield
        check(sender.is_alive(), "the ingest stopped")
    finally:
        stop.set()
        sender.join()


def drawn(blocks: Iterable[object]) -> None:
    for block in blocks:
        for column in block.columns if isinstance(block, Columns) else ():
            drawn(column)


def front_page(views: Views, window: Window) -> Iterator[object]:
    yield views.is_empty(), views.is_live
    yield sources.freshness(check_sources(views.store))
    yield from fleet.fleet(views, window)


def pages() -> dict[str, Callable[[Views], Iterable[object]]]:
    year, month = Window(), Window(datetime.now(UTC) - timedelta(30))
    return {
        "Front page, the whole year": lambda views: front_page(views, year),
        "Front page, 30 days": lambda views: front_page(views, month),
        "Jobs": lambda views: job_list.job_list(views, job_list.Selection(), year),
        "One job": lambda views: job.details(views, job.read_job(views, "100050"), year),
        "Nodes": nodes.all_nodes,
        "One node": lambda views: nodes.one_node(views, "gpu1001", year),
        "Cost: spend": lambda views: cost.spend(views, "team", year),
        "Cost: spend, 30 days": lambda views: cost.spend(views, "team", month),
        "Cost: capacity": lambda views: capacity.capacity(views, year),
        "Cost: reliability": lambda views: reliability.reliability(views, year),
    }


def time_pages(folder: Path, truth: Truth, repeats: int) -> None:
    with ours(folder, roles=ROLES) as server, connect(str(folder), create=False) as client:
        store = TimedStore(client)
        _remote(server).await_analysis()
        await_review(server)
        (hours,) = server.sql(f"SELECT sum(productive_gpu_hours) FROM {fleet.DAYS}")
        useful_s = truth.gpu_seconds * sum(part for entry, part in PERIODS if entry == "productive")
        check(math.isclose(hours * 3600, useful_s), "the days do not sum to the jobs")
        with ingest(server):
            for name, page in pages().items():
                try:
                    runs = Runs([_timed(page, store, server) for _ in range(repeats)])
                except StoreError as error:
                    row(name, f"failed: {str(error)[:120]}", is_met=False)
                    continue
                is_front = name.startswith("Front")
                row(
                    f"{name}; {truth.jobs:,} jobs, {SCRAPED_NODES * GPUS_A_NODE:,} GPUs sending",
                    runs,
                    peak_mb=runs.peak_mb,
                    result=f"{runs.cpu_s:.2f} CPU-s in the service",
                    target=f"under {TARGET_S} s" if is_front else "",
                    is_met=runs.wall_s < TARGET_S if is_front else None,
                )


def _timed(page: Callable[[Views], Iterable[object]], store: TimedStore, server: Server) -> Cost:
    """The time that the page waits for its queries. Drawing it is left out."""
    used_s, store.waited_s = server.cpu_s(), 0
    drawn(page(Views(store)))
    return Cost(store.waited_s, server.cpu_s() - used_s, server.peak_mb())


def main() -> None:
    flags = parser(__doc__).parse_args()
    print(HEADER)
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        build(small, FEW_JOBS)
        truth = build(large, round(JOBS * flags.scale))
        few, many = passes(small, FEW_JOBS), passes(large, truth.jobs)
        histories = {f"{truth.jobs:,} from sacct": many}
        pods = add_pods(large, round(365 * min(flags.scale, 1)))
        histories[f"those and {pods:,} pods"] = with_pods = passes(large, truth.jobs + PASSES)
        add_jobs_with_steps(small, trained := round(JOBS_WITH_STEPS * min(flags.scale, 1)))
        histories[f"{trained:,} with steps"] = passes(small, jobs := FEW_JOBS + PASSES + trained)
        add_traced_jobs(small, traced := round(TRACED_JOBS * flags.scale))
        ranks = traced * TRACED_NODES * GPUS_A_NODE
        histories[f"{traced:,} more with traces, {ranks:,} files in all"] = passes(
            small, jobs + PASSES + traced
        )
        for after, later in histories.items():
            show_passes(after, later, few)
        for held, started in (("", many), (f" and {pods:,} pods", with_pods)):
            row(
                f"`serve` starts on {truth.jobs:,} jobs{held}",
                f"ready in {started.start_s:.1f} s, first pass over in {started.first_s:.1f} s, "
                f"history reviewed beside the passes in {started.reviewed_s:.0f} s",
                peak_mb=started.peak_mb,
                baseline=f"{few.start_s:.1f} s, {few.first_s:.1f} s, {few.peak_mb:,.0f} MB",
            )
        time_pages(large, truth, flags.repeats)


if __name__ == "__main__":
    main()
