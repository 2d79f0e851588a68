"""Fuzz the parsers: `python tests/fuzz.py --cpu-s 600`. It exits 1 if it finds a fault.

Each case is a damaged sample, public capture or OTLP request. A file that is read, and is unlike
those before it, is also stored, analysed and reported. The first input of each fault is kept.
"""

import argparse
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path

from damage import damaged, stretched
from otlp_samples import REQUESTS, damaged_body
from polars.exceptions import PanicException
from properties import BrokenPropertyError, check_linear, check_report, facts_in, facts_sent, traits

from flopledger.app import reporting
from flopledger.core.errors import InputError
from flopledger.ingest.formats import detect
from flopledger.ingest.source import Source

from samples import OTHER_LAYOUTS, SAMPLES
from scratch_store import ScratchStore
from support import DATA, ROOT

_MOST_BYTES = 30_000


def _captures():
    """Each that is small, and the opening lines of larger ones."""
    for path in sorted(DATA.rglob("*")):
        try:
            source = Source(path)
            name, data = detect(source).name, source.head
        except InputError:
            continue
        if len(data) <= _MOST_BYTES:
            yield name, data
        elif source.is_text and not data.lstrip().startswith((b"{\n", b"[")):
            yield name, data[:_MOST_BYTES].rpartition(b"\n")[0] or b"\n"


class Fuzzer:
    def __init__(self, flags, folder):
        self.counts, self.faults = Counter(), Counter()
        self._flags, self._chance = flags, random.Random(flags.seed)
        self._path, self._page = folder / "job" / "rank_1", folder / "report.html"
        self._path.parent.mkdir()
        self._seen, self._reporting_s = set(), 0
        self._seeds = {}
        for name, data in (*SAMPLES, *OTHER_LAYOUTS, *_captures()):
            if not flags.only or name in flags.only:
                self._seeds.setdefault(name, []).append(data)

    def run(self):
        self._began_s, chance = time.process_time(), self._chance
        while time.process_time() - self._began_s < self._flags.cpu_s:
            if chance.random() < self._flags.requests:
                name = chance.choice(list(REQUESTS))
                self._try(name, self._send, damaged_body(name, chance))
                continue
            name = chance.choice(list(self._seeds))
            # The lesser of two draws, since our own samples come first and cost the least.
            seed = self._seeds[name][min(chance.choices(range(len(self._seeds[name])), k=2))]
            if chance.random() < self._flags.stretched:
                small, large = stretched(seed, chance)
                self._try(name, partial(self._stretch, small), large)
            else:
                self._try(name, self._read, damaged(seed, chance))

    def _try(self, name, check, data):
        try:
            check(name, data)
        except KeyboardInterrupt:
            raise
        except (Exception, BrokenPropertyError, PanicException) as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [one for one in frames if "flopledger" in Path(one.filename).parts] or frames
            place = f"{'/'.join(Path(own[-1].filename).parts[-2:])}:{own[-1].lineno}"
            fault = f"{place} {type(error).__name__}" + f" {name}" * (own is frames)
            self.faults[fault] += 1
            if self.faults[fault] == 1:
                kept = self._flags.keep / f"{self._flags.seed}-{len(self.faults)}-{name}_1"
                kept.parent.mkdir(parents=True, exist_ok=True)
                kept.write_bytes(data)
                print(f"{fault}: {str(error)[-200:]!a} in {kept.name}", flush=True)

    def _send(self, name, body):
        self.counts["requests"] += 1
        facts_sent(REQUESTS[name][0], body)

    def _stretch(self, small, name, large):
        self.counts["stretched files"] += 1
        check_linear(self._path, small, large)

    def _read(self, name, data):
        self.counts["damaged files"] += 1
        self._path.write_bytes(data)
        found, frames = facts_in(self._path)
        self.counts["of them read"] += bool(found)
        began_s = time.process_time()
        if not found or self._reporting_s > self._flags.reported * (began_s - self._began_s):
            return
        if (own := traits(found, frames)) <= self._seen:
            return
        self._seen |= own
        self.counts["of them reported"] += 1
        try:
            check_report(self._path, *["--html", self._page] * (self._chance.random() < 0.05))
        finally:
            self._reporting_s += time.process_time() - began_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-s", type=float, default=60)
    parser.add_argument("--seed", default="0")
    parser.add_argument("--only", nargs="+", metavar="FORMAT")
    parser.add_argument("--keep", type=Path, default=ROOT / "build" / "fuzz")
    parser.add_argument("--requests", type=float, default=0.15, help="their share of the cases")
    parser.add_argument("--stretched", type=float, default=0.03, help="their share of the files")
    parser.add_argument("--reported", type=float, default=0.5, help="their share of the time")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, closing(ScratchStore()) as scratch:
        reporting.temporary_store = scratch.emptied
        fuzzer = Fuzzer(flags, Path(folder))
        fuzzer.run()
    print(", ".join(f"{count:,} {what}" for what, count in sorted(fuzzer.counts.items())))
    print(f"{len(fuzzer.faults)} faults in {fuzzer.faults.total():,} cases")
    return bool(fuzzer.faults)


if __name__ == "__main__":
    sys.exit(main())
