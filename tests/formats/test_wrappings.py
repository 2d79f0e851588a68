"""What surrounds a file's text must not change what is read."""

import bz2
import json
import tarfile

import pytest
from reading_support import assert_same_facts, read

from flopledger.core.errors import InputError
from flopledger.core.facts import CONTRACT_ROWS, JOB_EVENTS

from support import event, only_job, report, run, worked_example, write_events


@pytest.mark.parametrize(
    "wrap",
    [lambda data: bz2.compress(data, 1), lambda data: bytes(3_000_000) + data],
    ids=["fast bzip2", "zeros left by log rotation"],
)
def test_the_text_inside_is_read(tmp_path, wrap):
    path = write_events(tmp_path / "events.csv", worked_example())
    path.write_bytes(wrap(path.read_bytes()))
    assert round(only_job(path)["goodput"], 4) == 0.4673


def test_an_archive_is_named_as_one(tmp_path):
    with tarfile.open(tmp_path / "logs.tgz", "w:gz") as archive:
        archive.add(write_events(tmp_path / "events.csv", worked_example()))
    assert "a tar archive; unpack it" in run("report", tmp_path / "logs.tgz").stderr


def test_padding_does_not_settle_an_ambiguous_comma(tmp_path):
    events = [event("start", 0), event("step", 2000, step=1, duration_s=" 1,234")]
    (outcome,) = report(write_events(tmp_path / "events.jsonl", events))["inputs"]
    assert "thousands or decimals" in outcome["warnings"][0]


@pytest.mark.parametrize(
    "save",
    [
        json.dumps,
        lambda events: json.dumps(events, indent=2),
        lambda events: "\n".join(["```jsonl", *map(json.dumps, events), "```", "ann@login1:~$ "]),
    ],
    ids=["a list", "an indented list", "a fence and a prompt"],
)
def test_events_as_json(tmp_path, save):
    clean = read(tmp_path, write_events(tmp_path / "e.csv", worked_example()).read_bytes())[2]
    _, reading, frames = read(tmp_path, save(worked_example()).encode())
    assert reading.warnings() == []
    assert_same_facts(frames, clean)


def test_points_mark_thousands_only_beside_decimal_commas(tmp_path):
    def terms(*rows):
        text = "\n".join(["provider;start;gpus;price", *rows])
        return read(tmp_path, text.encode())[2][CONTRACT_ROWS].select("gpus", "price").rows()

    rows = "a;2026-05-01;2.000;2,5", "b;2026-05-01;8;1.234,5", "Total;;2.008;"
    assert terms(*rows) == [(2000, 2.5), (8, 1234.5)]
    assert terms("a;2026-05-01;8;2.125") == [(8, 2.125)]
    with pytest.raises(InputError, match="pass --decimal-mark comma"):
        terms("a;2026-05-01;2.048;2")


def test_times_that_could_be_a_spreadsheets_days_get_a_warning(tmp_path):
    for first, is_warned_of in ((46143.25, True), (0, False)):
        text = f"job,time,event\na,{first},start\na,46143.5,end\n"
        _, reading, frames = read(tmp_path, text.encode())
        assert ("spreadsheet's days" in str(reading.warnings())) == is_warned_of
        assert len(frames[JOB_EVENTS]) == 2
