"""Bytes on disk for real H100 series, beside VictoriaMetrics, and figures for sizing a disk.

Both servers are sent the same OTLP bodies, and merge all they can before they are measured. The
series are public captures, read from --data. A value's bytes are all the files of its parts, with
their indexes, and what names the series: for flopledger its GPUs, streams and spans.
"""

import math
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from flopledger.core.gpu_fields import meaning
from flopledger.sql.store import open_store

import receivers
from harness import FLOPLEDGER, HEADER, check, parser, row, run
from otlp_bodies import FIELDS, GPUS_A_NODE, SCRAPE_S, Fleet, Node, packed, traces

# Every column of the captures that flopledger stores, under dcgm-exporter's name.
NAMES = {
    "power_w": "DCGM_FI_DEV_POWER_USAGE",
    "temp_c": "DCGM_FI_DEV_GPU_TEMP",
    "mem_used_mib": "DCGM_FI_DEV_FB_USED",
    "gpu_util_pct": "DCGM_FI_DEV_GPU_UTIL",
    "mem_util_pct": "DCGM_FI_DEV_MEM_COPY_UTIL",
    "sm_active": "DCGM_FI_PROF_SM_ACTIVE",
    "tensor_active": "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE",
    "dram_active": "DCGM_FI_PROF_DRAM_ACTIVE",
    "throttle_reasons": "DCGM_FI_DEV_CLOCKS_EVENT_REASONS",
    "energy_mj": "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION",
}
DAY_S = 86_400
SCRAPES_A_BODY = 100
OF_THE_SERIES = ("gpu_samples", "gpu_devices", "streams", "spans")


def captures(folder: Path, copies: int) -> list[pl.DataFrame]:
    """A frame for each node, with eight rows for each time."""
    nodes = []
    for path in sorted(folder.glob("train_h100x*.csv.gz")):
        read = pl.read_csv(path, columns=["timestamp", "gpu", *NAMES], infer_schema_length=None)
        whole = read.drop_nulls().filter(pl.len().over("timestamp") == GPUS_A_NODE)
        time_ms = (pl.col("timestamp") * 1000).round().cast(pl.Int64)
        nodes.append(whole.with_columns(time_ms=time_ms).sort("time_ms", "gpu"))
    if not nodes:
        print(f"Real series are left out: {folder} has no train_h100x*.csv.gz", file=sys.stderr)
    return nodes * copies


def every_ten_seconds(node: pl.DataFrame) -> pl.DataFrame:
    """The captures are minutes long, at 10 Hz. Each scrape is used once, in strides of 10 s."""
    scrape = pl.int_range(pl.len()) // GPUS_A_NODE
    stride = SCRAPE_S * 10
    strided = node.sort(scrape % stride, scrape, "gpu")
    # The counter of energy goes on rising where the stride starts again.
    used_mj = pl.col("energy_mj").diff().over("gpu")
    used_mj = pl.when(used_mj >= 0).then(used_mj).otherwise(pl.col("power_w") * SCRAPE_S * 1000)
    return strided.with_columns(used_mj=used_mj.round()).with_columns(
        time_ms=pl.col("time_ms").min() + scrape * SCRAPE_S * 1000,
        energy_mj=(pl.col("energy_mj").first() + pl.col("used_mj").cum_sum()).over("gpu"),
    )


def bodies(nodes: list[pl.DataFrame]) -> Iterator[bytes]:
    for number, frame in enumerate(nodes):
        node = Node(number, list(NAMES.values()))
        values = frame.select(pl.col(NAMES).cast(pl.Float64)).to_numpy()
        scrapes = values.reshape(-1, GPUS_A_NODE, len(NAMES)).transpose(0, 2, 1)
        times_ns = frame["time_ms"].gather_every(GPUS_A_NODE).to_numpy() * 10**6
        for at in range(0, len(scrapes), SCRAPES_A_BODY):
            own = slice(at, at + SCRAPES_A_BODY)
            yield packed(b"".join(map(node.scrape, times_ns[own], scrapes[own])))


def merged_bytes(folder: Path, *tables: str) -> dict[str, int]:
    with open_store(str(folder)) as store:
        for table in tables:
            store.command(f"OPTIMIZE TABLE {table} FINAL")
        sizes = store.frame(
            "SELECT table, sum(bytes_on_disk) FROM system.parts WHERE active GROUP BY 1"
        )
    return {table: size for table, size in sizes.iter_rows() if table in tables}


def check_values(folder: Path, nodes: list[pl.DataFrame]) -> None:
    """Every value comes back as it was sent, in the stored unit."""
    with open_store(str(folder)) as store:
        stored = store.frame(
            "SELECT m.* FROM gpu_metrics AS m JOIN gpu_devices AS d USING gpu "
            "ORDER BY d.host, m.time, d.index"
        )
    sent = pl.concat(nodes, how="vertical_relaxed")
    check(stored["time"].dt.epoch("ms").equals(sent["time_ms"]), "the stored times differ")
    for column, name in NAMES.items():
        known = meaning(name)
        assert known
        expected = sent[column].to_numpy() * known.factor
        is_same = np.allclose(stored[known.field.column].to_numpy(), expected, 1e-15, 0)
        check(is_same, f"the stored {known.field.column} is not what was sent")


def peer_bytes(program: str, folder: Path, sent: list[bytes], values: int) -> int:
    with receivers.peer(program, folder) as server:
        server.send("metrics", sent, 2)
        check(server.metric("vm_rows_added_to_storage_total") == values, "the peer lost values")
        server.get("/internal/force_merge")
        time.sleep(1)
        while server.metric(r"vm_active_force_merges|vm_active_merges\{.*\}"):
            time.sleep(0.2)
    return sum(path.stat().st_size for path in (folder / "data").rglob("*") if path.is_file())


def series(work: str, nodes: list[pl.DataFrame], folder: Path, target: float | None) -> float:
    """Bytes for each sample of a GPU."""
    folder.mkdir()
    sent, samples = list(bodies(nodes)), sum(map(len, nodes))
    values = samples * len(NAMES)
    with receivers.ours(folder / "ours") as server:
        server.send("metrics", sent, 16)
    size_bytes = sum(merged_bytes(folder / "ours", *OF_THE_SERIES).values())
    check_values(folder / "ours", nodes)
    work, ours = f"Disk, {values:,} real H100 values {work}", f"{size_bytes / values:.2f} B a value"
    if program := receivers.peer_program():
        theirs = peer_bytes(program, folder / "peer", sent, values)
        row(
            work,
            ours,
            baseline=f"{receivers.peer_name(program)}: {theirs / values:.2f} B a value",
            result=f"{size_bytes / theirs:.2f} × the bytes",
            target=f"{target} × or less" if target else "",
            is_met=size_bytes <= target * theirs if target else None,
        )
    else:
        row(work, ours)
    return size_bytes / samples


def real_series(nodes: list[pl.DataFrame], folder: Path) -> None:
    series("as captured, at 10 Hz", nodes, folder / "captured", 1.1)
    spaced = list(map(every_ten_seconds, nodes))
    sample_bytes = series(f"taken {SCRAPE_S} s apart", spaced, folder / "spaced", None)
    gpu_day(f"these {len(NAMES)} fields", sample_bytes)


def every_field(folder: Path, scrapes: int) -> None:
    """Its noise is new in every scrape, which packs worse than a real sensor's."""
    fleet = Fleet(4)
    with receivers.ours(folder) as server:
        server.send("metrics", fleet.bodies(scrapes, 4), 128)
        (stored,) = server.sql("SELECT count() FROM gpu_samples FINAL")
    samples = fleet.points // len(FIELDS)
    check(int(stored) == samples, f"the store has {stored} of {samples} samples")
    sample_bytes = sum(merged_bytes(folder, *OF_THE_SERIES).values()) / samples
    gpu_day(f"all {len(FIELDS)} fields, generated,", sample_bytes)


def gpu_day(what: str, sample_bytes: float) -> None:
    day_kb = sample_bytes * DAY_S / SCRAPE_S / 1e3
    row(f"Disk, a GPU-day of {what} at {SCRAPE_S} s", f"{day_kb:.0f} kB")


def trainer_steps(folder: Path, steps: int) -> None:
    files, location = folder / "files", folder / "store"
    run(FLOPLEDGER, "simulate", files, "--gpus=8", f"--steps={steps}", "--formats=trainer_log")
    run(FLOPLEDGER, "import", files, "--tz=UTC", f"--store={location}")
    with open_store(str(location)) as store:
        stored = store.frame("SELECT sum(steps) FROM steps").item()
    check(stored == steps, f"the store has {stored} of {steps} steps")
    size_bytes = sum(merged_bytes(location, "log_facts", "result_steps").values())
    work = f"Disk, {steps:,} steps of a simulated Megatron log, with their results"
    row(work, f"{size_bytes / steps:.0f} B a step")


def inspector(folder: Path, requests: int) -> None:
    made = traces(64, requests, 0)
    with receivers.ours(folder) as server:
        server.send("logs", made.bodies, 128)
        (stored,) = server.sql("SELECT count() FROM collectives FINAL")
    check(int(stored) == made.records, f"the store has {stored} of {made.records} records")
    size_bytes = merged_bytes(folder, "collectives")["collectives"]
    work = f"Disk, {made.records:,} generated Inspector records"
    row(work, f"{size_bytes / made.records:.1f} B a record")


def main() -> None:
    options = parser(__doc__, repeats=1)
    data = os.environ.get("FLOPLEDGER_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data"
    options.add_argument("--data", type=Path, default=Path(data) / "gpu")
    flags = options.parse_args()
    nodes = captures(flags.data, math.ceil(flags.scale))
    if not receivers.peer_program():
        print(receivers.NO_PEER, file=sys.stderr)
    print(HEADER)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if nodes:
            real_series(nodes, folder)
        every_field(folder / "fields", math.ceil(720 * flags.scale))
        trainer_steps(folder / "steps", math.ceil(5000 * flags.scale))
        inspector(folder / "inspector", math.ceil(8 * flags.scale))


if __name__ == "__main__":
    main()
