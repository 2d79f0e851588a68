"""Bad files are refused by name, within bounds, and never with a traceback."""

import json
import pickle
import random
import sys
from pathlib import Path

import pytest
from properties import MAX_GROWTH_KIB, BrokenPropertyError, bounded, facts_in
from reading_support import read

from flopledger.core.errors import InputError
from flopledger.ingest.source import FREE_EXPANSION_BYTES, MAX_LINE_CHARS, zstd

from memory import run_capped
from samples import CONFIG, TEXT_SAMPLES
from support import run, write
from trace_samples import ras_text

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
        ("sinfo", "NODELIST STATE\n" + " idle\n".join(_LISTS), "more than 200,000"),
        ("machines", f"host,rack\n{machines}", "more than 200,000"),
    ):
        yield name, text.encode(), reason


@pytest.mark.system
def test_past_a_limit_comes_a_refusal_in_bounded_time_and_memory(tmp_path):
    reasons = {}
    for name, data, reasons[name] in past_each_limit():
        (tmp_path / name).write_bytes(data)
    command = [Path(sys.executable).with_name("flopledger"), "report", tmp_path]
    status, peak_kib, stderr = run_capped(command, MAX_CPU_S)
    lines = stderr.splitlines()
    assert status == 1
    assert peak_kib < MAX_MEMORY_KIB
    for name, reason in reasons.items():
        assert any(f"{name}: " in line and reason in line for line in lines), (name, lines)


def test_memory_is_measured_apart_from_what_this_process_once_used():
    size_bytes = (MAX_GROWTH_KIB + 2**16) * 1024
    for _ in range(2):
        with pytest.raises(BrokenPropertyError, match="of memory"), bounded(MAX_CPU_S):
            bytes([1]) * size_bytes
    _, peak_kib, _ = run_capped([sys.executable, "-c", "b'x' * 2**27"], MAX_CPU_S)
    assert 2**17 < peak_kib < 2**18


def shared_lists():
    value = [0]
    for _ in range(60):
        value = [value, value]
    return value


def dump_with(ranks):
    return pickle.dumps({"pg_config": {"0": {"ranks": ranks}}}, 2)


_LOOP = []
_LOOP.append(_LOOP)
_LISTS = [f"r{n}n[1-110000]" for n in range(1000)]
_MISMATCHES = "".join(f"#0-{n} ({n:x}) MISMATCH\n" for n in range(1000))
_EVENT = "job,time,event,hosts,gpu_indices\na,1780000000,start,"
SMALL_BUT_ENDLESS = {
    "brackets": (f"{_EVENT}n{'[1-190000]' * 200},", "more than 200,000"),
    "long names": (f"{_EVENT}{'n' * 10**5}[1-190000],", "longer than 255"),
    "indices": (f"{_EVENT},n[1-190000]:0-99", "more than 2,000,000 GPUs"),
    "switches": (
        json.dumps({"topology": "t", "tree": {"switches": [{"nodes": one} for one in _LISTS]}}),
        "more than 200,000",
    ),
    "communicators": (ras_text(_MISMATCHES, size=600_000), "ranks in all"),
    "shared lists": (dump_with(shared_lists()), "repeats itself"),
    "a loop": (dump_with(_LOOP), "repeats itself"),
    # Hashing this key would overflow the interpreter's own stack.
    "a deep key": (b"\x80\x02}U\x09pg_config" + b"\x85" * 10**6 + b"Ns.", "nested too deeply"),
}


@pytest.mark.parametrize("name", SMALL_BUT_ENDLESS)
def test_a_few_bytes_that_stand_for_billions_are_refused(tmp_path, name):
    data, reason = SMALL_BUT_ENDLESS[name]
    with bounded(), pytest.raises(InputError, match=reason):
        read(tmp_path, data if isinstance(data, bytes) else data.encode())


OTHER_TEXTS = {
    "long table": "time,gpu,metric,value\n1780000000,0,DCGM_FI_DEV_GPU_UTIL,40\n",
    "sacct with free text": "JobID|JobName|State|Comment\n7|a|FAILED|b\n",
}


@pytest.mark.parametrize(
    ("name", "after", "piece"),
    [
        ("nvidia_smi", "timestamp,", " "),
        ("kernel_log", "Fault", "x"),
        ("nccl_tests", "# ", "x"),
        ("nccl_tests", "sum ", "1"),
        ("dcgm_exporter", "UTIL{", "a"),
        ("grafana_csv", '"Time",', "a-"),
        ("flight_recorder", "all_reduce", "1"),
        ("sdk", "", "\n "),
        ("long table", "GPU_UTIL,40", "x"),
        ("sacct with free text", "7|a", "|"),
    ],
)
def test_a_long_run_of_one_character_costs_no_more_than_its_length(tmp_path, name, after, piece):
    text = (TEXT_SAMPLES | OTHER_TEXTS)[name]
    assert after in text
    facts_in(write(tmp_path / "rank_1", text.replace(after, f"{after} {piece * 50_000}!", 1)))
