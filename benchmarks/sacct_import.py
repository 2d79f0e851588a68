"""CPU time and peak memory of reading a large sacct file, beside Polars splitting the same file.

Usage: python benchmarks/sacct_import.py [ROWS]. Every row is an allocation, the costliest kind.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

FIELDS = "JobID|User|Account|State|ExitCode|Submit|Start|End|Elapsed|NodeList|AllocTRES|JobName"
SPLIT = "import sys, polars; polars.read_csv(sys.argv[1], separator='|', infer_schema=False)"
PARSE = """
import sys, pathlib
from flopledger.ingest.formats import detect
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.reading import Reading
from flopledger.ingest.source import Source
reading = Reading(Source(pathlib.Path(sys.argv[1])), TimeReader("Europe/Zurich"))
detect(reading.source).read(reading)
assert (reading.records, reading.skipped) == (int(sys.argv[2]), 0)
"""
STORE = """
import sys, pathlib
from flopledger.core.options import Options
from flopledger.ingest.importer import import_paths
from flopledger.sql.store import open_store
with open_store(sys.argv[1] + ".store", create=True) as store:
    (read,) = import_paths(store, [pathlib.Path(sys.argv[1])], Options(tz="Europe/Zurich"))
assert read.records == int(sys.argv[2])
"""


def write_year(path: Path, rows: int) -> None:
    chance = random.Random(1)
    with path.open("w") as file:
        print(FIELDS, file=file)
        for job in range(rows):
            start_s, lasted_s = 1_750_000_000 + job * 31_536_000 // rows, chance.randrange(86_400)
            times_s = start_s - chance.randrange(9000), start_s, start_s + lasted_s
            times = "|".join(f"{datetime.fromtimestamp(t, UTC):%FT%T}" for t in times_s)
            nodes = sorted(chance.sample(range(2048), chance.choice((1, 1, 1, 2, 4, 16))))
            hosts = f"gpu[{','.join(f'{node:04}' for node in nodes)}]"
            tres = f"cpu={96 * len(nodes)},gres/gpu={8 * len(nodes)},mem={chance.randrange(2000)}G"
            state = chance.choice(("COMPLETED|0:0", "FAILED|1:0", "CANCELLED by 1001|0:0"))
            elapsed = f"{datetime.fromtimestamp(lasted_s, UTC):%T}"
            user = chance.randrange(500)
            row = (job + 1000, f"u{user}", f"team{user % 20}", state, times, elapsed, hosts, tres)
            print(*row, f"run-{job}", sep="|", file=file)


def measure(code: str, *arguments: object) -> tuple[float, float, float]:
    """Seconds on the clock, CPU seconds, and peak resident megabytes."""
    began_s = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the measured program failed")
    cpu_s = usage.ru_utime + usage.ru_stime
    return time.perf_counter() - began_s, cpu_s, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    rows = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    with tempfile.TemporaryDirectory() as folder:
        write_year(path := Path(folder) / "sacct.txt", rows)
        print(f"{rows:,} rows, {path.stat().st_size / 1e6:.0f} MB")
        cases = {"Polars splits it": SPLIT, "parse": PARSE, "parse and store": STORE}
        results = {name: measure(code, path, rows) for name, code in cases.items()}
    _, base_s, base_mb = results["Polars splits it"]
    for name, (wall_s, cpu_s, peak_mb) in results.items():
        ratios = f"{cpu_s / base_s:5.1f}x CPU {peak_mb / base_mb:5.1f}x memory"
        print(f"{name:18}{wall_s:6.1f} s{cpu_s:6.1f} CPU s{peak_mb:6.0f} MB  {ratios}")


if __name__ == "__main__":
    main()
