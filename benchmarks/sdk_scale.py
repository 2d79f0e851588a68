"""What a large job's SDK records cost the service: reading them, and a pass of the analysis.

The records are made here, in the SDK's format and at its rates, with one rank that waits for data.
"""

import argparse
import json
import resource
import tempfile
import time

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from flopledger.app.analysis.analyst import Analyst
from flopledger.ingest.otlp.committer import Committer
from flopledger.ingest.otlp.logs import read_logs
from flopledger.sql.store import open_store
from flopledger_sdk import _rows
from flopledger_sdk._recorder import STEP, Row

T0_US = 1_777_629_600 * 10**6
STEP_NS = 10**9
STARVED_RANK = 77


def record(rank: int, ranks: int, steps: int) -> str:
    is_timeline = _rows.is_timeline(rank, ranks)
    size = 1 if is_timeline else _rows.block_steps(ranks)
    rows = []
    for last in range(size - 1, steps, size):
        row = Row(STEP, last, last, (last + 1 - size) * STEP_NS, (last + 1) * STEP_NS)
        row.count, row.value = size, size * 8192
        row.wait_ns = size * STEP_NS // 10 * (rank == STARVED_RANK)
        row.own_ns -= row.wait_ns
        rows.append(row)
    status = {"flopledger_sdk": 1, "run": "large", "process": f"{rank:016x}", "serial": 1}
    status |= {"started_us": T0_US, "opened_us": T0_US, "time_us": T0_US + steps * 10**6}
    status |= {"rank": rank, "world_size": ranks, "host": f"n{rank // 8}", "pid": rank % 8}
    status |= {"is_timeline": is_timeline, "period_s": _rows.send_period_s(rank, ranks)}
    status |= {"block_steps": _rows.block_steps(ranks), "steps": steps}
    status |= {"gc_us": 0, "longest_gc_us": 0, "dropped": 0}
    return json.dumps(status | {"rows": _rows.columns(rows, T0_US * 1000)})


def request(texts: list[str]) -> ExportLogsServiceRequest:
    built = ExportLogsServiceRequest()
    scope = built.resource_logs.add().scope_logs.add()
    for text in texts:
        one = scope.log_records.add()
        one.body.string_value = text
        one.attributes.add(key="flopledger.format").value.string_value = "sdk"
    return built


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=16_384)
    parser.add_argument("--steps", type=int, default=1024, help="of a second each")
    flags = parser.parse_args()
    ranks = flags.ranks

    alone = [request([record(rank, ranks, 128)]) for rank in range(2, 102)]
    began_s = time.process_time()
    for one in alone:
        read_logs(one, (), None)
    each_s = (time.process_time() - began_s) / len(alone)
    rate = sum(1 / _rows.send_period_s(rank, ranks) for rank in range(ranks))
    print(
        f"Reading    {each_s * 1e3:.1f} ms × {rate:.0f} requests/s: {each_s * rate:.0%} of a core"
    )

    with tempfile.TemporaryDirectory() as folder, open_store(folder, create=True) as store:
        committer = Committer(store)
        for first in range(0, ranks, 2048):
            texts = [record(r, ranks, flags.steps) for r in range(first, min(first + 2048, ranks))]
            committer.submit(read_logs(request(texts), (), None)).result()
        committer.close()
        began_s = time.process_time()
        failed = Analyst(store).run_pass().failed
        pass_s = time.process_time() - began_s
        assert not failed, failed
        rows = store.frame("SELECT count() FROM sdk_steps").item()
        waited = store.frame("SELECT sum(gpu_seconds) FROM ledger WHERE entry = 'data_wait'").item()
    print(
        f"Stored     {rows:,} rows, {rows / ranks / flags.steps:.1%} of one for each rank and step"
    )
    print(f"Analysis   {pass_s:.1f} CPU-s a pass, {pass_s / flags.steps:.2%} of the job's length")
    print(f"data_wait  {waited / ranks / flags.steps:.1%} of the ledger, where 10.0% was planted")
    print(
        f"Memory     {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MiB at most"
    )


if __name__ == "__main__":
    main()
