"""Fuzz the parsers: `python tests/helpers/fuzz.py --cpu-s 600`. It exits 1 if it finds a fault.

A case is a damaged sample, public capture or OTLP request, or a simulated job with a few damaged
files. What is read, and is unlike all before it, is also stored, analysed and reported. The first
input of each fault is kept.
"""

import argparse
import random
import re
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import closing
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
from support import DATA, ROOT, run

_MOST_BYTES = 30_000
_REPORTED_TOGETHER = 6  # most of a report's cost is fixed
_SHARES = {"files": 5, "jobs": 3, "requests": 1, "stretches": 1}
"""Of the time."""
_SMALL_JOB = "--gpus=8 --steps=16 --checkpoint-every=5 --traced=6:14"
_JOBS = {"slow": "--fault=slow_rank", "hung": "--fault=hang", "failed": "--fault=gpu_fault"}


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
        self._flags, self._chance, self._folder = flags, random.Random(flags.seed), folder
        self._case = folder / "case"
        self._seen, self._seeds, self._unreported = set(), {}, []
        for name, data in (*SAMPLES, *OTHER_LAYOUTS, *_captures()):
            if not flags.only or name in flags.only:
                self._seeds.setdefault(name, []).append(data)
        for name, more in _JOBS.items():
            assert run("simulate", folder / name, *f"{_SMALL_JOB} {more}".split()).exit_code == 0

    def run(self):
        kinds = [kind for kind in _SHARES if kind in self._flags.kinds]
        spent_s = dict.fromkeys(kinds, 0)
        while sum(spent_s.values()) < self._flags.cpu_s:
            kind, began_s = min(kinds, key=lambda k: spent_s[k] / _SHARES[k]), time.process_time()
            shutil.rmtree(self._case, ignore_errors=True)
            self._case.mkdir()
            try:
                getattr(self, f"_{kind}")()
            except (Exception, BrokenPropertyError, PanicException) as error:
                self._keep(error)
            spent_s[kind] += time.process_time() - began_s

    def _keep(self, error):
        frames = traceback.extract_tb(error.__traceback__)
        own = [one for one in frames if "flopledger" in Path(one.filename).parts] or frames
        place = f"{'/'.join(Path(own[-1].filename).parts[-2:])}:{own[-1].lineno}"
        self.faults[fault := f"{place} {type(error).__name__}"] += 1
        if self.faults[fault] == 1:
            kept = self._flags.keep / f"{self._flags.seed}-{len(self.faults)}"
            shutil.copytree(self._case, kept, dirs_exist_ok=True)
            print(f"{fault}: {str(error)[-200:]!a} in {kept}", flush=True)

    def _seed(self):
        own = self._chance.choice(list(self._seeds.values()))
        # The lesser of two draws, since our own samples come first and cost the least.
        return own[min(self._chance.choices(range(len(own)), k=2))]

    def _is_new(self, path):
        found, frames = facts_in(path)
        self.counts["damaged files"] += 1
        self.counts["damaged files that were read"] += bool(found)
        before = len(self._seen)
        self._seen |= traits(found, frames)
        return len(self._seen) > before

    def _report(self):
        self.counts["reports"] += 1
        page = ["--html", self._folder / "page.html"] * (self._chance.random() < 0.05)
        check_report(self._case, *page)

    def _requests(self):
        self.counts["requests"] += 1
        name = self._chance.choice(list(REQUESTS))
        (self._case / name).write_bytes(body := damaged_body(name, self._chance))
        facts_sent(REQUESTS[name][0], body)

    def _stretches(self):
        self.counts["stretched files"] += 1
        check_linear(self._case / "rank_1", *stretched(self._seed(), self._chance))

    def _files(self):
        (path := self._case / "rank_1").write_bytes(data := damaged(self._seed(), self._chance))
        self._unreported += [data] * self._is_new(path)
        if len(self._unreported) == _REPORTED_TOGETHER:
            path.unlink()
            while self._unreported:
                (folder := self._case / str(len(self._unreported))).mkdir()
                (folder / "rank_1").write_bytes(self._unreported.pop())
            self._report()

    def _jobs(self):
        job = self._folder / self._chance.choice(list(_JOBS))
        shutil.copytree(job, self._case, dirs_exist_ok=True)
        by_kind = {
            re.sub(r"\d+", "", str(path.relative_to(self._case))): path
            for path in sorted(self._case.rglob("*"))
            if path.is_file() and path.stat().st_size
        }
        for path in self._chance.sample(list(by_kind.values()), 3):
            sound = path.read_bytes()
            for _ in range(5):
                path.write_bytes(damaged(sound, self._chance))
                if self._is_new(path):
                    break
        self._report()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-s", type=float, default=60)
    parser.add_argument("--seed", default="0")
    parser.add_argument("--only", nargs="+", metavar="FORMAT")
    parser.add_argument("--keep", type=Path, default=ROOT / "build" / "fuzz")
    parser.add_argument("--kinds", nargs="+", choices=list(_SHARES), default=list(_SHARES))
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
