"""The manual's examples are run, unless a comment above one begins with `not run:`."""

import ast
import re
import shutil
import subprocess
from collections import UserList
from pathlib import Path

import click
import pytest
from servers import sql_port

from flopledger.app.cli import main
from flopledger.app.cli.serve import service_settings
from flopledger.app.cli.settings import section
from flopledger.ingest.formats import line_formats
from flopledger.simulator.example import write_example
from flopledger.sql.limits import Limits

from manual_pages import PAGES, README, blocks, commands, words
from support import ROOT, only_job, per_gpu, run, write

DOCS = ROOT / "docs"
# The others use the run that this one makes.
IN_ORDER = sorted(PAGES, key=lambda page: page.name != "report.md")
WITH_PORT = "run with the SQL port"
PARAMETERS = "--param=since=2026-09-01", "--param=until=2026-10-01"


class Batch(UserList):
    def numel(self):
        return len(self)


def run_line(line):
    """In this process, since each new one would spend a second on its imports."""
    program, *arguments = words(line)
    reaches_out = {"serve", "demo", "agent", "test"} & set(arguments[:2]) or any(
        re.match(r"/|~|\$|\w+://", word) for word in arguments
    )
    assert program == "flopledger", "mark the block `<!-- not run: WHY -->`"
    assert not reaches_out, "mark the block `<!-- not run: WHY -->`"
    stdin = (ROOT / arguments[-1]).read_text() if "<" in arguments else None
    result = run(*commands(line)[0], stdin=stdin)
    assert result.exit_code == 0, result.stderr
    assert result.output.strip()


def run_block(block):
    if block.language == "sh":
        for line in filter(words, block.text.replace("\\\n", " ").splitlines()):
            run_line(line)
    elif block.language == "sql":
        result = run("sql", *PARAMETERS, "--format", "jsonl", block.text)
        assert (result.exit_code, bool(result.stdout)) == (0, True), result.stderr
    elif block.language == "python":
        exec(block.text, {"config": "llama3-8b", "loader": [Batch(range(8))] * 3, "loss": 2.5})
    elif block.remark.startswith("file: "):
        write(Path(block.remark.removeprefix("file: ")), block.text)


def run_with_port(block, url, capsys):
    text = block.text.replace("8123", url.rpartition(":")[2]).replace("localhost", "127.0.0.1")
    if block.language == "python":
        exec(text, {})
        assert "productive" in capsys.readouterr().out
    elif not shutil.which("curl"):
        pytest.skip("there is no curl")
    else:
        assert '"gpu_hours"' in subprocess.check_output(["bash", "-ec", text], text=True)


def test_the_examples_run_in_one_folder_and_store(tmp_path, monkeypatch, subtests, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("FLOPLEDGER_ENDPOINT", "FLOPLEDGER_DIR", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OTEL_LOGS_EXPORTER", "none")
    monkeypatch.setenv("FLOPLEDGER_STORE", str(tmp_path / "store"))
    found = blocks("sh", "sql", "python", "csv", pages=IN_ORDER)
    for block in found:
        if not block.remark.startswith(("not run: ", WITH_PORT)):
            with subtests.test(str(block)):
                run_block(block)
    monkeypatch.setenv("FLOPLEDGER_READ_TOKEN", "the-token")
    with sql_port(tmp_path / "store", "the-token", Limits()) as url:
        for block in (block for block in found if block.remark == WITH_PORT):
            with subtests.test(str(block)):
                run_with_port(block, url, capsys)


def test_every_block_is_of_a_kind_that_is_checked():
    checked = {"sh", "sql", "python", "csv", "toml", "console", "text"}
    assert [str(block) for block in blocks() if block.language not in checked] == []


def test_python_that_is_not_run_is_valid():
    for block in blocks("python"):
        assert ast.parse(block.text, str(block)).body


@pytest.mark.parametrize("block", blocks("toml"), ids=str)
def test_serve_takes_the_settings(block, tmp_path, monkeypatch):
    monkeypatch.setenv("PAGERDUTY_KEY", "0" * 32)
    monkeypatch.setenv("SLACK_URL", "http://127.0.0.1")
    arguments = ["--config", str(write(tmp_path / "settings.toml", block.text))]
    with main.commands["serve"].make_context("serve", arguments, click.Context(main)) as context:
        service_settings(context.params).check()
        assert line_formats(section("log_pattern"))


@pytest.mark.parametrize("block", blocks("console"), ids=str)
def test_a_commands_shown_output(block, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    assert run(*commands(block.text)[0]).stdout == block.text.partition("\n")[2]


def test_the_event_table(tmp_path):
    (block,) = blocks("csv", pages=[DOCS / "formats.md"])
    job = only_job(write(tmp_path / "events.csv", block.text))
    assert per_gpu(job) == {"startup": 60, "productive": 20, "teardown": 10}


def test_the_readme_shows_what_make_demo_prints(tmp_path, monkeypatch):
    (flags,) = re.findall(r"flopledger report build/demo (.*)", (ROOT / "Makefile").read_text())
    monkeypatch.setenv("COLUMNS", "100")
    write_example(tmp_path)
    (shown,) = blocks("text", pages=[README])
    assert run("report", tmp_path, *flags.split()).stdout[: len(shown.text)] == shown.text
