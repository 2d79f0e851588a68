"""What a pass of the health analysis costs as the store grows: it should cost what is new.

Usage: python benchmarks/fleet_health.py [GPUS]. Each pass takes in one scrape of every GPU and
one Xid line. Its CPU time is shown beside that of sifting the whole store, from the same run.
"""

import resource
import statistics
import sys
import tempfile
import time

import polars as pl

from flopledger.analytics.assembly.evidence import Evidence
from flopledger.app.analysis.fleet_health import FleetHealth
from flopledger.core.facts import GPU_DEVICES, GPU_SAMPLES, GPU_XIDS, SPANS, STREAMS
from flopledger.core.frames import US_PER_S
from flopledger.core.places import NO_PLACES
from flopledger.sql import publishing
from flopledger.sql.store import Store, open_store

START_S, SCRAPE_S, PASSES = 1_780_000_000, 30, 5
STREAM = {"stream": 1, "format": "gpu_metrics", "is_live": True, "options": "{}", "imported": 0}


def write(store: Store, devices: pl.DataFrame, scrapes: range) -> None:
    times = pl.DataFrame({"time": [(START_S + n * SCRAPE_S) * US_PER_S for n in scrapes]})
    samples = devices.join(times, how="cross").with_columns(
        page=0,
        slice=pl.lit(""),
        util=0.99,
        sm_clock_mhz=1750,
        gpu_temp_c=70,
        power_w=690,
        clock_events=4,
        xid=0,
        pcie_replays=0,
        row_remap_failed=0,
    )
    hosts = devices["host"]
    lines = [
        {"stream": 1, "kind": "xid", "code": 31, "pci": "0000:1b:00", "time": at_us}
        | dict.fromkeys(("node", "host"), hosts[n * 8 % len(hosts)])
        for n, at_us in zip(scrapes, times["time"], strict=True)
    ]
    facts = {GPU_SAMPLES: GPU_SAMPLES.conform(samples), GPU_XIDS: GPU_XIDS.from_rows(lines)}
    store.write_facts({**facts, GPU_DEVICES: devices}, STREAMS.from_rows([STREAM]))


def pass_cpu_s(store: Store, health: FleetHealth, since_us: int) -> float:
    evidence = Evidence()
    evidence.set_streams(store.read_streams())
    changes = publishing.read_changes(store, since_us)
    facts = {table: store.read_table(table) for table in (SPANS, GPU_DEVICES)}
    began_s = time.process_time()
    health.take_in(changes, evidence.streams, facts)
    health.book.attach([], evidence.streams, NO_PLACES)
    health.publish(evidence.streams, NO_PLACES)
    return time.process_time() - began_s


def measure(gpus: int, hours: int) -> tuple[float, float]:
    rows = [{"stream": 1, "gpu": f"GPU-{n}", "host": f"n{n // 8}"} for n in range(gpus)]
    devices, stored = GPU_DEVICES.from_rows(rows), hours * 3600 // SCRAPE_S
    with tempfile.TemporaryDirectory() as folder, open_store(folder, create=True) as store:
        for first in range(0, stored, 120):
            write(store, devices, range(first, first + 120))
        health = FleetHealth(store, is_leader=True)
        whole_s, passes_s = pass_cpu_s(store, health, 0), []
        for scrape in range(stored, stored + PASSES):
            since_us = time.time_ns() // 1000
            write(store, devices, range(scrape, scrape + 1))
            passes_s.append(pass_cpu_s(store, health, since_us))
        if store.frame("SELECT sum(records) FROM faults").item() != stored + PASSES:
            sys.exit("some Xid lines are in no fault")
    return whole_s, statistics.median(passes_s)


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 4096
    print("| Hours stored | Whole store, CPU s | One pass, CPU s | Pass over whole |")
    print("|---|---|---|---|")
    for stored_hours in (1, 8):
        whole, one = measure(count, stored_hours)
        print(f"| {stored_hours} | {whole:.2f} | {one:.2f} | {one / whole:.2f} |", flush=True)
    print(f"\nPeak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MiB")
