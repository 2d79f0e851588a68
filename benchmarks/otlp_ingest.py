"""DCGM scrapes and Inspector records over OTLP into `flopledger serve`, beside the peers.

Bodies are made beforehand and sent as a collector sends them: protobuf over HTTP, with gzip. The
sender shares the machine. Each server first takes one untimed scrape of every node, so that
VictoriaMetrics has indexed its series. It acknowledges before its data is durable, and flopledger
after. Linux only.
"""

import gzip
import math
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import polars as pl
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from flopledger.core.gpu_fields import meaning

import receivers
from harness import HEADER, Cost, Runs, alternate, check, growth, parser, row
from otlp_bodies import FIELDS, GPUS_A_NODE, SCRAPE_S, Fleet, Traces, traces

NODES, SCRAPES = 2048, 4
POINTS_A_SCRAPE = len(FIELDS) * GPUS_A_NODE
# The collector's defaults: batches of about 8,192 points, from ten consumers for each gateway.
BATCH_POINTS, GATEWAY_CONNECTIONS = 8192, 40
TRACED_NODES, TRACE_REQUESTS = 256, 4
# The plain loop is slow, and its rate does not depend on how much it is given.
DECODED_SHARE = 1 / 16


def timed(work: Callable[[], object]) -> Cost:
    began_s, used_s = time.perf_counter(), time.process_time()
    work()
    return Cost(time.perf_counter() - began_s, time.process_time() - used_s, 0)


def decode(bodies: Sequence[bytes]) -> int:
    """The baseline: each point's name, labels, time and value, and nothing is stored."""
    points = 0
    for body in bodies:
        found = []
        for sent in ExportMetricsServiceRequest.FromString(gzip.decompress(body)).resource_metrics:
            for metric in (m for scope in sent.scope_metrics for m in scope.metrics):
                for point in metric.gauge.data_points or metric.sum.data_points:
                    labels = {pair.key: pair.value.string_value for pair in point.attributes}
                    found.append((metric.name, labels, point.time_unix_nano, point.as_double))
        points += len(found)
    return points


def rate(count: float, runs: Runs, unit: str) -> str:
    return f"{count / runs.wall_s:,.0f} {unit}/s in {runs}, {runs.cpu_s:.2f} CPU-s"


def compare_dcgm(
    work: str,
    rounds: list[list[bytes]],
    points: int,
    connections: int,
    servers: dict[str, receivers.Server],
) -> None:
    def sender(server: receivers.Server) -> Callable[[], Cost]:
        turns = iter(rounds)
        return lambda: server.send("metrics", next(turns), connections)

    share, decoded = rounds[0][: math.ceil(len(rounds[0]) * DECODED_SHARE)], []
    loop, ours, *peers = alternate(
        len(rounds),
        lambda: timed(lambda: decoded.append(decode(share))),
        *map(sender, servers.values()),
    )
    baselines = [
        *((name, points, runs, 0.5) for name, runs in zip(list(servers)[1:], peers, strict=True)),
        ("A Python loop that only decodes", decoded[0], loop, 2),
    ]
    for name, count, runs, least in baselines:
        ratio = (points / ours.wall_s) / (count / runs.wall_s)
        memory = f", {runs.peak_mb:,.0f} MB, not yet durable" if runs.peak_mb else ""
        row(
            f"DCGM over OTLP, {work}, {points:,} points",
            rate(points, ours, "points"),
            peak_mb=ours.peak_mb,
            baseline=f"{name}: {rate(count, runs, 'points')}{memory}",
            result=f"{ratio:.2f} × the rate",
            target=f"{least} × or more",
            is_met=ratio >= least,
        )


def at_their_pace(server: receivers.Server, scrapes: list[bytes]) -> None:
    nodes = len(scrapes)
    paced = server.send("metrics", scrapes, math.ceil(nodes / 4), nodes / SCRAPE_S)
    row(
        f"DCGM over OTLP, {nodes * GPUS_A_NODE:,} GPUs at their own pace of {SCRAPE_S} s",
        f"{paced.cpu_s / paced.wall_s:.2f} of a core",
        peak_mb=paced.peak_mb,
    )


def dcgm(folder: Path, nodes: int, scrapes: int, repeats: int) -> None:
    fleet, program = Fleet(nodes), receivers.peer_program()
    with ExitStack() as running:
        servers = {"flopledger": running.enter_context(receivers.ours(folder / "dcgm"))}
        if program:
            name = receivers.peer_name(program)
            servers[name] = running.enter_context(receivers.peer(program, folder / "peer"))
        else:
            print(receivers.NO_PEER, file=sys.stderr)
        ours, *peers = servers.values()
        batch = BATCH_POINTS // POINTS_A_SCRAPE
        first = fleet.bodies(1, batch)
        for server in servers.values():
            server.send("metrics", first, 4)
        points = nodes * scrapes * POINTS_A_SCRAPE
        for work, nodes_a_body, connections in _shapes(nodes):
            rounds = [fleet.bodies(scrapes, nodes_a_body) for _ in range(repeats)]
            compare_dcgm(work, rounds, points, connections, servers)
        for server in peers:
            stored = server.metric("vm_rows_added_to_storage_total")
            check(stored == fleet.points, f"the peer has {stored} of {fleet.points} points")
        at_their_pace(ours, fleet.bodies(1))
        at_their_pace(ours, fleet.bodies(1, nodes=math.ceil(nodes / 8)))
        _check_points(ours, fleet)


def inspector(folder: Path, requests: int, repeats: int) -> None:
    files = folder / "traces"
    files.mkdir()
    made = [traces(TRACED_NODES, requests, n, None if n else files) for n in range(repeats)]
    records, turns, paths = made[0].records, (one.bodies for one in made), sorted(files.iterdir())
    # Polars is told the schema, since inferring it from each short file would be most of its time.
    schema = pl.read_ndjson(paths[0]).schema

    def read() -> None:
        check(len(pl.read_ndjson(paths, schema=schema)) == records, "Polars lost records")

    with receivers.ours(folder / "inspector") as server:
        ours, polars = alternate(
            repeats, lambda: server.send("logs", next(turns), 2 * TRACED_NODES), lambda: timed(read)
        )
        _check_records(server, made)
    ratio = polars.wall_s / ours.wall_s
    row(
        f"Inspector over OTLP, stored, {records:,} records",
        rate(records, ours, "records"),
        peak_mb=ours.peak_mb,
        baseline=f"Polars only reads the files: {rate(records, polars, 'records')}",
        result=f"{ratio:.2f} × the rate",
        target="0.4 × or more",
        is_met=ratio >= 0.4,
    )


def costs_at(nodes: int, scale: float) -> dict[str, Cost]:
    """Each on a new service, so that its peak memory is its own."""
    costs, batch = {}, BATCH_POINTS // POINTS_A_SCRAPE
    for work, nodes_a_body, connections in _shapes(nodes):
        with tempfile.TemporaryDirectory() as folder, receivers.ours(Path(folder, "s")) as server:
            fleet = Fleet(nodes)
            server.send("metrics", fleet.bodies(1, batch), 4)
            bodies = fleet.bodies(math.ceil(SCRAPES * scale), nodes_a_body)
            costs[f"DCGM over OTLP, {work}"] = server.send("metrics", bodies, connections)
            _check_points(server, fleet)
    with tempfile.TemporaryDirectory() as folder, receivers.ours(Path(folder, "s")) as server:
        made = traces(TRACED_NODES, math.ceil(TRACE_REQUESTS * scale), 0)
        costs["Inspector over OTLP"] = server.send("logs", made.bodies, 2 * TRACED_NODES)
        _check_records(server, [made])
    return costs


def _shapes(nodes: int) -> list[tuple[str, int, int]]:
    """Each with its nodes in a request, and its connections."""
    batch = BATCH_POINTS // POINTS_A_SCRAPE
    return [
        ("a node a request", 1, math.ceil(nodes / 4)),
        (f"{batch} nodes a request", batch, GATEWAY_CONNECTIONS),
    ]


def _check_points(server: receivers.Server, fleet: Fleet) -> None:
    values = " + ".join(f"count({m.field.column})" for n in FIELDS if (m := meaning(n)))
    stored, power_w = server.sql(f"SELECT {values}, sum(power_w) FROM gpu_samples FINAL")
    check(int(stored) == fleet.points, f"the store has {stored} of {fleet.points} points")
    check(math.isclose(power_w, fleet.power_w), "the stored power is not what was sent")


def _check_records(server: receivers.Server, sent: Sequence[Traces]) -> None:
    stored = server.sql("SELECT count(), sum(duration_us) FROM collectives FINAL")
    expected = [sum(one.records for one in sent), sum(one.total_us for one in sent)]
    check(list(map(int, stored)) == expected, f"the store has {stored}, not {expected}")


def main() -> None:
    options = parser(__doc__, has_growth=True)
    options.add_argument("--nodes", type=int, default=NODES, help="of eight GPUs, for DCGM")
    options.add_argument("--only", choices=("dcgm", "inspector"))
    flags = options.parse_args()
    if flags.growth:
        growth(partial(costs_at, flags.nodes), flags.scale)
        return
    print(HEADER)
    with tempfile.TemporaryDirectory() as folder:
        if flags.only != "inspector":
            dcgm(Path(folder), flags.nodes, math.ceil(SCRAPES * flags.scale), flags.repeats)
        if flags.only != "dcgm":
            inspector(Path(folder), math.ceil(TRACE_REQUESTS * flags.scale), flags.repeats)


if __name__ == "__main__":
    main()
