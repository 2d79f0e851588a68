"""Bad files are refused by name, within bounds, and never with a traceback."""

import json
import os
import random
import resource
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from damage import damaged
from reading_support import read

from flopledger.core.errors import InputError
from flopledger.ingest.source import FREE_EXPANSION_BYTES, MAX_LINE_CHARS, zstd

from samples import CONFIG, SAMPLES, TEXT_SAMPLES
from support import run

MAX_CPU_S, MAX_MEMORY_KIB = 120, 2**20


@pytest.mark.parametrize("alphabet", [range(256), b"abc 0123,;|{}[]:=\n"], ids=["bytes", "text"])
def test_a_file_of_noise_exits_1_with_its_name(tmp_path, alphabet):
    (tmp_path / "noise.log").write_bytes(bytes(random.Random(1).choices(alphabet, k=50_000)))
    result = run("report", tmp_path / "noise.log")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "noise.log: " in result.stderr
    assert "in no format that flopledger reads" in result.stderr


def past_each_limit():
    """Each file's name, its bytes and the reason for refusing it."""
    deep = "[" * 10**5
    events = "".join(f"a,1780000000,start,r{n}n[1-150000]\n" for n in range(1000))
    nodes = "".join(f"NodeName=r{n}n[1-110000] CPUs=1\n" for n in range(1000))
    machines = "".join(f"r{n}n[1-110000],r1\n" for n in range(1000))
    yield "bomb", zstd.compress(b"\n" * 2**24) * (64 * FREE_EXPANSION_BYTES // 2**24), "unpacks to"
    for name, text, reason in (
        ("line", "step " * (MAX_LINE_CHARS // 4), "line 1: longer than"),
        ("json", json.dumps(CONFIG)[:-1] + f', "a": {deep}', "JSON that is nested too deeply"),
        ("yaml", f"apiVersion: v1\nkind: Pod\nmetadata:\n  name: a\nspec: {deep}", "not YAML"),
        (
            "trace",
            TEXT_SAMPLES["profiler_trace"].replace('"args": {', f'"args": {{"a": {deep}'),
            "not a JSON trace",
        ),
        ("list", "job,time,event,hosts\na,1780000000,start,n[1-999]r[1-999]", "more than 200,000"),
        ("events", f"job,time,event,hosts\n{events}", "more than 200,000"),
        ("nodes", nodes, "more than 200,000"),
        ("machines", f"host,rack\n{machines}", "more than 200,000"),
    ):
        yield name, text.encode(), reason


@pytest.mark.system
def test_past_a_limit_comes_a_refusal_in_bounded_time_and_memory(tmp_path):
    reasons = {}
    for name, data, reasons[name] in past_each_limit():
        (tmp_path / name).write_bytes(data)
    command = [Path(sys.executable).with_name("flopledger"), "report", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        resource.prlimit(process.pid, resource.RLIMIT_CPU, (MAX_CPU_S, MAX_CPU_S))
        lines = process.stderr.read().splitlines()
        _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) == 1
    assert usage.ru_maxrss < MAX_MEMORY_KIB
    for name, reason in reasons.items():
        assert any(f"{name}: " in line and reason in line for line in lines), (name, lines)


@pytest.mark.system
@pytest.mark.parametrize(("name", "data"), SAMPLES, ids=[name for name, _ in SAMPLES])
def test_damage_gives_facts_or_an_input_error_and_nothing_else(tmp_path, name, data):
    """FLOPLEDGER_TEST_MUTATIONS makes it a long run."""
    chance = random.Random(name)
    outcomes = set()
    for _ in range(int(os.environ.get("FLOPLEDGER_TEST_MUTATIONS", 120))):
        with suppress(InputError):
            outcomes.add(read(tmp_path, damaged(data, chance), "Europe/Zurich")[0])
    assert name in outcomes
