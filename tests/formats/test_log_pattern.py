import re

import pytest

from flopledger.core.errors import FlopledgerError
from flopledger.ingest.formats import line_formats
from flopledger.simulator.formats.megatron_log import stamp

from support import ROOT, T0, event, has_note, only_job, per_gpu, run, write, write_events
from trainer_samples import text


def line(at_s, message, layout="%Y-%m-%d %H:%M:%S.%f"):
    return f"3: {stamp(T0 + at_s, layout)} INFO {message}"


def settings(tmp_path, step):
    return "--config", write(tmp_path / "settings.toml", f"[[log_pattern]]\nstep = '{step}'")


def test_the_manuals_pattern(tmp_path):
    manual = (ROOT / "docs" / "formats.md").read_text()
    table = re.search(r"```toml\n(\[\[log_pattern\]\].*?)```", manual, re.DOTALL)[1]

    def launch(at_s, first, last):
        return [line(at_s, "starting on 8 GPUs")] + [
            line(at_s + 40 + 10 * (n - first), f"update {n} loss=2.5 tokens=4,096 took 10000 ms")
            for n in range(first, last + 1)
        ]

    lines = [*launch(0, 1, 5), *(line(85, f"saved step 5 in {s} s") for s in (5.0, 4.9))]
    lines += [line(95, "update 6 loss=2.5 tokens=4,096 took 10000 ms"), *launch(500, 6, 8)]
    log = write(tmp_path / "log", text([*lines, line(562, "training done")]))
    assert run("report", log).exit_code == 1
    job = only_job(log, "--config", write(tmp_path / "settings.toml", table))
    assert (job["state"], job["gpus"], job["tokens_per_s"]) == ("COMPLETED", 8, 409.6)
    expected = {"productive": 80, "startup": 60, "checkpoint": 5, "lost_work": 10, "teardown": 2}
    assert per_gpu(job) == expected


def test_fast_steps_with_stamps_in_whole_seconds(tmp_path):
    lines = [line(0.3 * n, f"it {n}", "%Y-%m-%d %H:%M:%S") for n in range(1001)]
    job = only_job(write(tmp_path / "log", text(lines)), *settings(tmp_path, r"it (?P<step>\d+)$"))
    assert (job["steps"], job["median_step_s"]) == (1000, pytest.approx(0.3, rel=0.03))


def test_an_edited_pattern_reads_an_imported_file_again(tmp_path, store):
    log = write(tmp_path / "log", text(f"it {n} 2.0" for n in range(1, 6)))
    run("import", log, "--store", store, *settings(tmp_path, r"^it (?P<step>\d+)"))
    job = only_job("--store", store)
    assert (job["steps"], job["median_step_s"]) == (5, None)
    assert has_note(job, "neither times nor durations")
    timed = settings(tmp_path, r"^it (?P<step>\d+) (?P<duration_s>\S+)")
    run("import", log, "--store", store, *timed)
    assert only_job("--store", store)["median_step_s"] == 2

    wrong = settings(tmp_path, r"^(?P<duration_s>it) (?P<step>\d+)")
    other = write_events(tmp_path / "other.csv", [event("submit", 0, "other")])
    assert "not a number" in run("import", log, other, "--store", store, *wrong).stderr
    assert only_job("--store", store, "--job", "log")["median_step_s"] == 2


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({}, "`step` must be given"),
        ({"step": "(?P<step>"}, "`step` is not a regular expression: missing )"),
        ({"step": r"it \d+"}, "needs a group for the step's number"),
        ({"step": "(?P<step>.)(?P<secs>.)"}, "cannot have a group 'secs'"),
        ({"step": "(?P<step>.)", "save": "x"}, "there is no key 'save'"),
        ({"step": "(?P<step>.)", "eval": 3}, "`eval` must be a regular expression"),
        ({"step": "(?P<step>.)", "counts_from": 2}, "0 or 1"),
    ],
)
def test_a_bad_pattern_is_refused(table, message):
    with pytest.raises(FlopledgerError, match=f"number 2 in the settings: .*{re.escape(message)}"):
        line_formats([{"step": "(?P<step>.)"}, table])


def test_a_bad_pattern_stops_the_command(tmp_path):
    result = run("report", write(tmp_path / "log", "it 1"), *settings(tmp_path, "("))
    assert result.exit_code == 1
    assert "[[log_pattern]] number 1" in result.stderr
