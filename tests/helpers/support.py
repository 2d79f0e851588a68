"""Helpers that run the product as its user does, through the command line and a real store."""

import csv
import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from flopledger.app.cli import main

ROOT = Path(__file__).parents[2]
DATA = Path(os.environ.get("FLOPLEDGER_TEST_DATA", ROOT.parent / "shared" / "data"))
T0 = 1_780_000_000

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason=f"the real files are not at {DATA}")


def run(*arguments, stdin=None):
    return CliRunner().invoke(main, [str(a) for a in arguments], stdin, catch_exceptions=False)


def report(*arguments):
    result = run("report", "--json", *arguments)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def only_job(*arguments):
    (job,) = report(*arguments)["jobs"]
    return job


def per_gpu(job):
    """The ledger's entries that have any time, in seconds of one GPU."""
    return {entry: seconds / job["gpus"] for entry, seconds in job["ledger"].items() if seconds}


def blamed(job, kind):
    return sorted(rank for f in job["findings"] if f["kind"] == kind for rank in f["ranks"])


def has_note(job, text):
    return any(text in note for note in job["notes"])


def expected(folder):
    return json.loads((DATA / folder / "expected.json").read_text())


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def event(name, at_s, job="j", **columns):
    return {"job": job, "time": T0 + at_s, "event": name, **columns}


def steps(first, last, from_s, each_s=10, **columns):
    return [
        event("step", from_s + each_s * (n - first + 1), step=n, duration_s=each_s, **columns)
        for n in range(first, last + 1)
    ]


def write_events(path, events):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(one) + "\n" for one in events)
        else:
            writer = csv.DictWriter(file, list(dict.fromkeys(k for one in events for k in one)))
            writer.writeheader()
            writer.writerows(events)
    return path


def worked_example():
    """The run that `docs/figures.md` works through."""
    return [
        event("submit", 0),
        event("start", 100, gpus=8),
        *steps(1, 20, 160),
        event("checkpoint", 380, duration_s=20, step=20),
        *steps(21, 30, 380),
        event("end", 780, state="NODE_FAIL"),
        event("start", 900, gpus=8),
        event("restore", 960, duration_s=30),
        *steps(21, 50, 960),
        event("checkpoint", 1280, duration_s=20, step=50),
        event("end", 1290, state="COMPLETED"),
    ]
