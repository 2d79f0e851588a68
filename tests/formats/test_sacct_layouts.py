"""However sacct was asked to print them, the same records give the same attempts."""

import csv
import io

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scheduler_samples import T0, at
from scheduler_support import Files, read_facts

from flopledger.core.errors import InputError
from flopledger.core.facts import ALLOCATIONS
from flopledger.core.hosts import expand_hosts
from flopledger.core.results import Cause, Party
from flopledger.ingest.formats import sacct
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.schedulers import slurm_facts
from flopledger.ingest.schedulers.columns import hosts_in, times_us

FIELDS = "JobID,JobName,State,Start,Elapsed,ExitCode,NodeList,ReqTRES,AllocTRES"
TRES = "billing=8,cpu=8,gres/gpu:h100=4,gres/gpu=4,node=3"
ROWS = [
    ("7", "my run", "CANCELLED by 5", at(0, ""), "1-00:00:00", "0:0", "n[01,03],m1", "cpu=1", TRES),
    ("7.batch", "batch", "CANCELLED", at(0, ""), "1-00:00:01", "0:15", "n01", "", TRES),
    ("8_[1-9%2]", "wait", "PENDING", "Unknown", "00:00:00", "0:0", "None assigned", "cpu=1", ""),
    ("9+1", "part", "OUT_OF_MEMORY", at(5, ""), "00:10:00", "0:125", "n02", "cpu=1", "gres/gpu=1"),
]
HELD = {"7": [("CANCELLED", 4, 86_400)], "8_[1-9%2]": [], "9+1": [("OUT_OF_MEMORY", 1, 600)]}
WIDTHS = (-12, 10, 15, 19, 10, 8, 15, 10, 60)


def delimited(mark, end=""):
    return [mark.join(row) + end + "\n" for row in (FIELDS.split(","), *ROWS)]


def fixed(rows=ROWS, fields=FIELDS, widths=WIDTHS):
    def cell(text, width):
        text = text if len(text) <= abs(width) else text[: abs(width) - 1] + "+"
        return (text.rjust(width) if width > 0 else text.ljust(-width)) + " "

    table = (fields.split(","), ["-" * abs(width) for width in widths], *rows)
    return ["".join(map(cell, row, widths)) + "\n" for row in table]


def spreadsheet(**how):
    csv.writer(text := io.StringIO(), **how).writerows([FIELDS.split(","), *ROWS])
    return [text.getvalue()]


LAYOUTS = {
    **{mark: delimited(mark) for mark in ("|", "|#", ";", "\t", ",", "xSEPx", "\x1f")},
    "parsable": delimited("|", end="|"),
    "under its command": ["$ sacct -P -o JobID,State,Elapsed\n", *delimited("|")],
    "fixed": fixed(),
    "fixed, pasted": ["  " + line.rstrip() + "\n" for line in fixed()],
    "csv": spreadsheet(),
    "csv, all quoted": spreadsheet(quoting=csv.QUOTE_ALL),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_with_a_header(tmp_path, layout):
    files = Files(tmp_path, "".join(LAYOUTS[layout]))
    assert (files.held, files.warnings) == (HELD, [])
    assert files.jobs[0].attempts[0].hosts == ["n01", "n03", "m1"]


@pytest.mark.parametrize("layout", ["|", "|#", "\t", ",", "parsable", "fixed"])
def test_with_no_header(tmp_path, layout):
    text = "".join(LAYOUTS[layout][2 if layout == "fixed" else 1 :])
    assert Files(tmp_path, text, columns=FIELDS).held == HELD
    with pytest.raises(InputError, match="--columns"):
        Files(tmp_path, text)


def test_narrow_columns_lose_no_job_and_invent_none(tmp_path):
    rows = [
        ("16325776_10", "a", "OUT_OF_MEMORY", "gres/gpu=2,mem=1G,node=1", "01:00:00"),
        ("16325776_10.batch", "batch", "FAILED", "gres/gpu=2", "01:00:00"),
        ("16325776_10.0", "python", "FAILED", "gres/gpu=2", "01:00:00"),
        ("16325776_2000", "a", "TIMEOUT", "billing=1,gres/gpu=16", "02:00:00"),
        ("16325776_2001", "a", "TIMEOUT", "gres/gpu=1", "03:00:00"),
    ]
    table = fixed(rows, "JobID,JobName,State,AllocTRES,Elapsed", (-12, 10, 10, 20, 10))
    files = Files(tmp_path, "".join(table).replace("gres/gpu=16", "gres/gpu=1+"))
    assert files.held == {
        "16325776_10": [("OUT_OF_MEMORY", 2, 3600)],
        "16325776_20+#1": [("TIMEOUT", None, 7200)],
        "16325776_20+#2": [("TIMEOUT", 1, 10_800)],
    }
    assert [warning.split()[:2] for warning in files.warnings] == [
        ["job", "ids"],
        ["AllocTRES", "is"],
    ]


def test_columns_are_counted_in_bytes(tmp_path):
    name = "训练 é"
    text = "".join(fixed()).replace("    my run", " " * (10 - len(name.encode())) + name)
    files = Files(tmp_path, text)
    assert (files.held, files.facts[ALLOCATIONS]["name"][0]) == (HELD, name)


def test_each_table_of_a_file_has_its_own_header(tmp_path):
    memory = fixed([("7", ""), ("7.batch", "1G")], "JobID,MaxRSS", (12, 10))
    other = "State|JobID|AllocTRES|ElapsedRaw\nFAILED|20|gres/gpu=2|5\n"
    files = Files(tmp_path, "".join([*fixed(), *memory, other]))
    assert files.held == HELD | {"20": [("FAILED", 2, 5)]}


def test_times_with_no_year_leave_the_bill(tmp_path):
    files = Files(tmp_path, "JobID|Start|Elapsed|AllocTRES\n7|Ystday 20:14|01:00:00|gres/gpu=2\n")
    assert (files.held, files.attempt.is_dated) == ({"7": [(None, 2, 3600)]}, False)
    assert "SLURM_TIME_FORMAT" in files.warnings[0]


@pytest.mark.parametrize(
    ("cells", "fault"),
    [
        ("2026-02-30T00:00:00|Unknown|n1|gres/gpu=1", "not a time"),
        ("46170.85|Unknown|n1|gres/gpu=1", "spreadsheet"),
        (f"{T0}|{T0 - 5}|n1|gres/gpu=1", "End is before Start"),
        (f"{T0}|{T0}|n[3-1]|gres/gpu=1", "rising range"),
        (f"{T0}|{T0}|n[1-150000,200000-290000]|gres/gpu=1", "more than 200,000 hosts"),
        (f"{T0}|{T0}|n1|gres/gpu=many", "not a number"),
    ],
)
def test_a_bad_row_is_named_and_spares_the_rest(tmp_path, cells, fault):
    good = f"1|{T0}|{T0 + 5}|n1|gres/gpu=1\n"
    files = Files(tmp_path, f"JobID|Start|End|NodeList|AllocTRES\n{good}2|{cells}\n")
    assert list(files.held) == ["1"]
    assert (files.warnings[0].startswith("skipped line 3: "), fault in files.warnings[0]) == (
        True,
        True,
    )


HEADER = "Cluster|JobID|User|State|ExitCode|Submit|Start|End|FailedNode|Timelimit|AllocTRES\n"


def record(state, code="0:0", job="7", node="", since_s=0, user="u1", cluster="c"):
    times = "|".join(str(T0 + since_s + seconds) for seconds in (0, 10, 110))
    return f"{cluster}|{job}|{user}|{state}|{code}|{times}|{node}|02:00:00|gres/gpu=2\n"


@pytest.mark.parametrize(
    ("records", "sign"),
    [
        (record("FAILED", "3:0"), (Cause.CRASH, "exit code 3", None)),
        (record("FAILED", "0:11"), (Cause.CRASH, "signal 11 (SIGSEGV)", None)),
        (record("TIMEOUT"), (Cause.TIME_LIMIT, "the time limit was 2 h", None)),
        (record("CANCELLED by 1001"), (Cause.CANCELLED, "CANCELLED by 1001", None)),
        (record("CANCELLED by 0"), (Cause.CANCELLED, "CANCELLED by 0", Party.PLATFORM)),
        (
            record("FAILED", "1:0") + record("OUT_OF_MEMORY", job="7.0"),
            (Cause.OUT_OF_MEMORY, "a step ended OUT_OF_MEMORY", None),
        ),
        (
            record("NODE_FAIL", node="n4"),
            (Cause.NODE_FAILURE, "the scheduler names n4 as the failed node", None),
        ),
    ],
)
def test_what_slurm_says_of_an_ending(tmp_path, records, sign):
    (found,) = Files(tmp_path, HEADER + records).attempt.signs
    assert (found.cause, found.detail, found.charged_to) == sign


def test_an_id_that_is_used_again_is_another_job(tmp_path):
    requeued = record("REQUEUED") + record("COMPLETED", since_s=110)
    again = record("FAILED", since_s=30 * 86_400, user="u2") + record("FAILED", cluster="d")
    held = Files(tmp_path, HEADER + requeued + again).held
    assert {job: len(attempts) for job, attempts in held.items()} == {
        "c/7": 2,
        "c/7#2": 1,
        "d/7": 1,
    }


def test_dumps_with_different_fields_count_a_job_once(tmp_path):
    others = (
        f"JobID|State|Start|End|NodeList\n7|FAILED|{T0 + 10}|{T0 + 110}|n1\n",
        "JobID|State|Elapsed\n7|FAILED|01:40\n",
    )
    files = Files(tmp_path, *others, HEADER + record("FAILED"))
    assert (files.held, files.attempt.hosts) == ({"7": [("FAILED", 2, 100)]}, ["n1"])


@pytest.mark.parametrize(("days", "billed_s"), [(1, 86_400), (900, 7200)])
def test_a_runaway_job_is_billed_to_its_limit(tmp_path, days, billed_s):
    row = f"7|RUNNING|{T0}|{days * 86_400}|120|gres/gpu=2\n"
    files = Files(tmp_path, "JobID|State|Start|ElapsedRaw|TimelimitRaw|AllocTRES\n" + row)
    assert files.held == {"7": [("RUNNING", 2, billed_s)]}
    assert any("runaway" in note for note in files.attempt.notes) == (days == 900)


def test_times_by_the_column_are_those_read_one_by_one():
    # Both of 2026's clock changes, and other spellings.
    texts = [f"2026-{day}T0{h}:41:07" for day in ("03-29", "10-25") for h in range(5)]
    texts += [str(T0), "2026-05-01T10:00:00+05:30", "2026/05/01 10:00:00"]
    texts += ["2026-05-01 10:59:59"]
    clock = TimeReader("Europe/Zurich")
    assert times_us(pl.Series(texts), clock)["us"].to_list() == list(map(clock.epoch_us, texts))


def test_a_bad_time_in_a_column_is_named_as_it_was_written():
    found = times_us(pl.Series(["2026-02-30T10:41:07", None, str(T0)]), TimeReader("UTC"))
    assert found["us"].to_list() == [None, None, T0 * 10**6]
    assert "2026-02-30T10:41:07" in found["fault"][0]
    assert found["fault"].count() == 1


@settings(max_examples=40, deadline=None)
@given(
    st.lists(
        st.lists(
            st.sampled_from(["n", "[1-3]", "[08,10]", "[2-1]", ",", "[", "x"]), max_size=4
        ).map("".join)
    )
)
def test_host_lists_by_the_column_are_those_read_one_by_one(hostlists):
    hosts, faults = hosts_in(pl.Series(hostlists, dtype=pl.String))
    for hostlist in hostlists:
        try:
            assert set(expand_hosts(hostlist)) <= hosts
            assert hostlist not in faults
        except InputError:
            assert hostlist in faults


def test_small_blocks_and_batches_give_the_same_facts(tmp_path, monkeypatch):
    times = "2026-05-01T10:00:00|2026-05-01T12:00:00"
    lines = ["JobID|State|Start|End|AllocTRES|JobName"]
    for n in range(12):
        lines += [f"{n}|FAILED|{times}|gres/gpu={n}|a|\xe9", f"{n}.0|OUT_OF_MEMORY|{times}||b"][
            : 1 + n % 2
        ]
    lines += ["", "99.0|FAILED|||", "JobID,State,Elapsed,AllocTRES", "50,FAILED,01:00,gres/gpu=1"]
    path = tmp_path / "saved"
    path.write_bytes("\r\n".join(lines).encode("latin-1"))
    whole, at_once = read_facts(path)
    monkeypatch.setattr(sacct, "_BLOCK_BYTES", 150)
    monkeypatch.setattr(slurm_facts, "_ROWS_IN_A_BATCH", 4)
    pieces, by_pieces = read_facts(path)
    assert pieces[ALLOCATIONS].equals(whole[ALLOCATIONS])
    assert (len(whole[ALLOCATIONS]), whole[ALLOCATIONS]["reason"].count()) == (13, 6)
    assert whole[ALLOCATIONS]["name"][0] == "a|\xe9"
    assert (by_pieces.records, by_pieces.warnings()) == (at_once.records, at_once.warnings())
