"""The output of nccl-tests and rccl-tests: the table in any layout, or the JSON of `-J`."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.facts import CHECK_RUNS
from flopledger.core.frames import Frames
from flopledger.core.redaction import excerpt
from flopledger.ingest.parsing.check_runs import (
    MAX_ERROR_CHARS,
    MAX_ERRORS,
    check_id,
    is_host,
    time_in_path,
)
from flopledger.ingest.parsing.json_values import is_json_with, json_object
from flopledger.ingest.reading import Fact, Format, Reading
from flopledger.ingest.source import Source

NAME = "nccl_tests"
_TESTS = (
    "all_reduce|all_gather|reduce_scatter|alltoallv?|broadcast|sendrecv|hypercube|scatter|gather|"
    "reduce"
)
_NAMED = re.compile(rf"(?<![a-z])({_TESTS})_perf")
_IN_PATH = re.compile(rf"(?<![a-z])({_TESTS.replace('_', '[_-]?')})(?![a-z])")
_HEADER = re.compile(r"nThread \d+ nGpus \d+ minBytes \d+")
_VERSION = re.compile(r"# [nr]ccl-tests version|# Collective test starting")
_DEVICE = re.compile(
    r"# +Rank +(\d{1,9}) (?:Group +(\d+) )?Pid +(\d{1,9}) on +(\S+) device +\d+ \[\S*\] *(.*)"
)
_FAILURE = re.compile(
    r"(?:(?<!\S)(\S+): )?Test (?:(CUDA|HIP|NCCL) failure \S+ *'?(.*)|(timeout.*))"
)
_KILLED = re.compile(
    r"CANCELLED AT .* DUE TO (TIME LIMIT|NODE FAILURE)|exited on signal (?:11|7|6)\b"
)
_OUT_OF_BOUNDS = re.compile(r"Out of bounds values *: *(\d+) *(OK|FAILED)")
_AVERAGE = re.compile(r"Avg bus bandwidth *: *(\S+) *(FAILED)?")
# What mpirun's --tag-output, srun's --label, pdsh and `kubectl logs --timestamps` put first.
_TAG = re.compile(
    r"^(?:\d{4}-\S+Z )?(?:\[[\w,]+\]<std(?:out|err)>:| *\d+: |[A-Za-z][\w.-]*: (?=[ #]))?"
)
_DEBUG = re.compile(
    r"(?:\[\d{4}-[\d :.-]+\] )?\S{1,300}:\d+:\d+ \[\d+\] (?:[\d.]+ )?(?:\S+:\d+ )?NCCL [A-Z]+\b.*"
)
_ROW_START = re.compile(r" *(\d{1,13}) +(\d{1,13}) +([a-z]\w*)(?: |$)")
_NUMBER = r"(?:\d++(?:\.\d*+)?(?:e[-+]?\d+)?|inf|-?nan)"
_RESULT = re.compile(rf"(?<!\d)({_NUMBER}) +({_NUMBER}) +({_NUMBER}) +({_NUMBER}|N/A)(?!\S)")
_DATE = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[-+]\d\d:?\d\d)?")
# These say that the test was set up wrongly, and nothing of the hardware.
_SET_UP = re.compile(
    r"out of memory|invalid (usage|argument|device)|driver version|no kernel image|busy or unavail"
    r"|named symbol|not supported|forward compat",
    re.IGNORECASE,
)


@dataclass
class _Run:
    line: int
    test: str | None
    time_us: int | None = None
    ranks: dict[int, tuple[str, int]] = field(default_factory=dict)
    groups: set[str] = field(default_factory=set)
    models: set[str] = field(default_factory=set)
    bus_gb_per_s: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    shape: set[str] = field(default_factory=set)
    """What tells one collective from another when the output does not name it."""
    errors: list[str] = field(default_factory=list)
    error_hosts: set[str] = field(default_factory=set)
    has_header: bool = False
    has_ended: bool = False
    has_wrong_values: bool = False

    def add_device(self, rank: int, group: str, pid: int, host: str, model: str) -> None:
        self.ranks[rank] = host, pid
        self.groups.add(group)
        self.models.add(model.strip())

    def add_result(self, size: int, bus_gb_per_s: float, wrong: float) -> None:
        if math.isfinite(bus_gb_per_s):
            self.bus_gb_per_s[size].append(bus_gb_per_s)
        self.has_wrong_values |= wrong >= 1


class _Table:
    """NCCL's debug lines land in the middle of rows, so a row is gathered over several lines."""

    def __init__(self, reading: Reading) -> None:
        self.runs: list[_Run] = []
        self._reading = reading
        self._command: str | None = None
        self._time_us: int | None = None
        self._size: int | None = None
        self._results = 0
        self._counts_wrong = True

    def add(self, number: int, text: str) -> None:
        if date := _DATE.search(text):
            with suppress(InputError):
                self._time_us = self._reading.times.epoch_us(date[0])
        text = self._without_debug(_TAG.sub("", text))
        if "concluded" not in text and (named := _NAMED.search(text)):
            self._command = named[1]
        if self._begins_run(text):
            self.runs.append(_Run(number, None, self._time_us))
            self._size = None
        if not self.runs and _FAILURE.search(text):
            self.runs.append(_Run(number, self._command, self._time_us))
        if self.runs:
            self._read(self.runs[-1], text)

    def _begins_run(self, text: str) -> bool:
        if not (_HEADER.search(text) or _VERSION.search(text)):
            return False
        return not self.runs or self.runs[-1].has_header or bool(self.runs[-1].errors)

    def _without_debug(self, text: str) -> str:
        if "NCCL " not in text or not (debug := _DEBUG.search(text)):
            return text
        # The host's name follows the row's last figure with no space between.
        word = debug[0].partition(":")[0]
        hosts = {host for host, _ in self.runs[-1].ranks.values()} if self.runs else set()
        host = max((host for host in hosts if word.endswith(host)), key=len, default=word)
        return text[: debug.start() + len(word) - len(host)]

    def _read(self, run: _Run, text: str) -> None:
        if _HEADER.search(text):
            run.has_header, run.test, self._command = True, self._command, None
        elif device := _DEVICE.search(text):
            run.add_device(int(device[1]), device[2], int(device[3]), device[4], device[5])
        elif "busbw" in text:
            # The old layout's last column is the largest error of the arithmetic, not a count.
            self._counts_wrong = "wrong" in text
        elif failure := _FAILURE.search(text):
            cause = (failure[3] or "").rstrip(" /'") or failure[4] or "no reason given"
            run.errors.append(
                f"{failure[2] or 'Test'} failure on {failure[1] or 'a rank'}: {cause}."
            )
            # NCCL's errors are often the victim's, but CUDA's are the node's own.
            if failure[1] and failure[2] in ("CUDA", "HIP"):
                run.error_hosts.add(failure[1])
        elif (killed := _KILLED.search(text)) and not run.has_ended and not run.errors:
            run.errors.append(f"It did not finish: {killed[0]}.")
        elif bounds := _OUT_OF_BOUNDS.search(text):
            run.has_wrong_values |= bounds[2] == "FAILED"
            run.has_ended = True
        elif average := _AVERAGE.search(text):
            run.has_ended = True
            if average[2]:
                run.errors.append(f"Its mean of {average[1]} GB/s is below NCCL_TESTS_MIN_BW.")
        elif not text.lstrip().startswith("#") and not run.has_ended:
            self._read_row(run, text)

    def _read_row(self, run: _Run, text: str) -> None:
        if start := _ROW_START.match(text):
            self._size, self._results = int(start[1]), 0
            text = re.sub(r"^ *(?:[a-z]+ +)?", "", text[start.end() :])
            # The root is a whole number, and so can a long time be: only the count tells.
            words = text.split()
            if words and re.fullmatch(r"-?\d+", words[0]) and len(words) % 4 in (1, 3):
                text = text.replace(words[0], "", 1)
            run.shape |= {start[3], *re.findall(r"\b(?:sum|prod|max|min|avg|none)\b", start.string)}
        if self._size is None or not re.fullmatch(r"[-+\d\s.:eNA/infa]*", text):
            return
        results = _RESULT.findall(text)
        # With -I, four figures of the iterations' spread follow each result.
        if len(results) == 4:
            results = results[::2]
        # A row has two results: out of place, then in place.
        for _, algbw, busbw, wrong in results[: 2 - self._results]:
            is_count = self._counts_wrong and wrong != "N/A"
            run.add_result(self._size, float(busbw), float(wrong) if is_count else 0)
            self._results += 1
            run.shape |= {f"unchecked {self._results}"} if wrong == "N/A" else set()
            if float(algbw) >= 1 and math.isfinite(factor := float(busbw) / float(algbw)):
                run.shape = {s for s in run.shape if s[0] != "×"} | {f"×{factor:.1f}"}


def _json_run(document: dict[str, Any], reading: Reading) -> _Run:
    named = _NAMED.search(str(document.get("args")))
    run = _Run(1, named[1] if named else None, has_ended="out_of_bounds" in document)
    with suppress(InputError):
        run.time_us = reading.times.epoch_us(str(document.get("start_time")))
    try:
        for device in document["config"]["devices"]:
            place = int(device["rank"]), str(device.get("group")), int(device["pid"])
            run.add_device(*place, str(device["hostname"]), str(device.get("device_info", "")))
        for row in document["results"]:
            for result in filter(None, (row.get("out_of_place"), row.get("in_place"))):
                run.add_result(int(row["size"]), float(result["bus_bw"]), result.get("nwrong") or 0)
        run.errors = [str(error) for error in document.get("errors") or () if error]
        run.has_wrong_values |= document.get("out_of_bounds", {}).get("count", 0) > 0
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"nccl-tests JSON with a missing or broken field: {error}") from None
    return run


def _row(run: _Run, reading: Reading) -> Fact:
    path = reading.source.name
    hosts = sorted({host for host, _ in run.ranks.values()} or run.error_hosts)
    errors = list(dict.fromkeys(excerpt(error, MAX_ERROR_CHARS) for error in run.errors))
    if run.has_wrong_values:
        status, errors = "failed", ["The collective returned wrong values.", *errors]
    elif errors:
        # The other ranks then fail too, for want of the first.
        status = "incomplete" if _SET_UP.search(errors[0]) else "failed"
    elif run.has_ended and run.bus_gb_per_s:
        status = "passed"
    else:
        status, errors = "incomplete", ["The output stops short: it hung, or is still running."]
    test = run.test or _test_in_name(path)
    figures = {size: max(values) for size, values in sorted(run.bus_gb_per_s.items())}
    setup = [f"{len(run.ranks)} ranks", f"{len(hosts)} hosts", *sorted(run.models)]
    setup += [f"{len(run.groups)} groups"] if len(run.groups) > 1 else []
    return {
        "check_id": check_id(sorted(run.ranks.items()) or (path, run.line), test, _outcome(run)),
        "tool": NAME,
        "test": test or "collective",
        "line": run.line,
        "time": run.time_us or time_in_path(path, reading.times),
        "hosts": list(filter(is_host, hosts)),
        "setup": ", ".join(setup if test else [*setup, *sorted(run.shape)]),
        "status": status,
        "errors": errors[:MAX_ERRORS],
        "error_hosts": sorted(filter(is_host, run.error_hosts)),
        "measures": list(map(str, figures)),
        "figures": list(figures.values()),
    }


def _test_in_name(path: str) -> str | None:
    if not (named := _IN_PATH.search(path.rpartition("/")[2].lower())):
        return None
    by_letters = {test.replace("_", ""): test for test in _TESTS.replace("v?", "").split("|")}
    return by_letters.get(re.sub("[_-]", "", named[1]))


def _outcome(run: _Run) -> object:
    """Containers reuse their pids, so the figures too must tell one run from the next."""
    return sorted(run.bus_gb_per_s.items()), run.errors, run.time_us


def recognises(source: Source) -> bool:
    if is_json_with(source, "nthreads", "minimum_bytes", "devices"):
        return True
    return any(
        ("nThread " in text and _HEADER.search(text))
        or (" failure " in text and _FAILURE.search(text))
        for _, text in source.lines()
    )


def read(reading: Reading) -> Frames:
    if is_json_with(reading.source, "nthreads", "minimum_bytes"):
        runs = [_json_run(json_object(reading.source.read_text()), reading)]
    else:
        table = _Table(reading)
        for number, text in reading.source.lines():
            table.add(number, text)
        runs = table.runs
    reading.records = len(runs)
    reading.require_records("run of nccl-tests")
    return {CHECK_RUNS: CHECK_RUNS.from_rows([_row(run, reading) for run in runs])}


FORMAT = Format(NAME, recognises, read)
