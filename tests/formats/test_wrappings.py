"""What surrounds a file's text must not change what is read."""

import bz2
import tarfile

import pytest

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
    (read,) = report(write_events(tmp_path / "events.jsonl", events))["inputs"]
    assert "thousands or decimals" in read["warnings"][0]
