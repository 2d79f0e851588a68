"""The JSON of `dcgmi diag -j`, from DCGM 1 to 4, with any text around it and with iterations."""

import re
from collections.abc import Iterator
from contextlib import suppress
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
from flopledger.ingest.parsing.json_values import NotJsonError, json_at
from flopledger.ingest.reading import Fact, Format, Reading
from flopledger.ingest.source import Source

NAME = "dcgm_diag"
_ROOTS = ("DCGM Diagnostic", "DCGM GPU Diagnostic")
_ROOT = re.compile(r'"DCGM (?:GPU )?Diagnostic"\s*:\s*\{')
_OPENING = re.compile(r"^[ \t]*(?=\{|\[\s*\{)", re.MULTILINE)
_SHELL_HOST = re.compile(r"([A-Za-z][\w.-]*): ?(.*)")
_STATUSES = {"pass": "passed", "fail": "failed", "warn": "warned"}
_GRAVITY = ("incomplete", "passed", "warned", "misconfigured", "failed")
_FIGURES = {
    "GFLOP/s": r"approximately (\d+(?:\.\d+)?) gigaflops",
    "GPU to host GB/s": r"GPU to Host bandwidth:\s*(\d+(?:\.\d+)?) GB/s",
    "Host to GPU GB/s": r"Host to GPU bandwidth:\s*(\d+(?:\.\d+)?) GB/s",
}
# DCGM's error ids that are about permissions, libraries, settings or a GPU in use.
_SET_UP_IDS = frozenset((18, 21, 22, 23, 24, 25, 26, 28, 29, 48, 55, 56, 72, 74, 89, 90, 96, 108))
_SET_UP_SEVERITY = 5
_SET_UP_WORDS = re.compile(
    r"persistence mode|graphics process|environment variable|permission|(deny|black)list"
    r"|cannot open library|processes running",
    re.IGNORECASE,
)
_NO_FIGURES: Fact = {"measures": [], "figures": []}
_MAX_DEPTH = 6
_MAX_GPU_INDEX = 1023

Json = dict[str, Any]


def _documents(text: str) -> Iterator[Any]:
    """dcgmi prints warnings around its JSON, and a log can hold several runs."""
    at = 0
    while opening := _OPENING.search(text, at):
        try:
            document, at = json_at(text, opening.end())
        except NotJsonError as error:
            if _ROOT.search(text, opening.end(), max(error.at, opening.end())):
                raise
            at = opening.end() + 1
        else:
            yield document


def _by_host(text: str) -> dict[str, str]:
    """pdsh and clush put each node's name before each of its lines."""
    lines = [line for line in text.splitlines() if line.strip()]
    matches = [match for line in lines if (match := _SHELL_HOST.fullmatch(line))]
    if len(matches) < 0.9 * len(lines):
        return {"": text}
    texts: dict[str, list[str]] = {}
    for match in matches:
        texts.setdefault(match[1], []).append(match[2])
    return {host: "\n".join(own) for host, own in texts.items()}


def _runs(value: Any, outer: Json, depth: int = 0) -> Iterator[tuple[Json, Json]]:
    """Each diagnostic, with the keys that stand beside and around it."""
    if isinstance(value, dict):
        outer = outer | {key.lower(): part for key, part in value.items()}
        if roots := [value[root] for root in _ROOTS if isinstance(value.get(root), dict)]:
            yield roots[0], outer
            return
    if isinstance(value, dict | list) and depth < _MAX_DEPTH:
        for part in value.values() if isinstance(value, dict) else value:
            yield from _runs(part, outer, depth + 1)


def _objects(value: Any) -> list[Json]:
    """JsonCpp leaves a null for each GPU or test that did not run."""
    return [part for part in value if isinstance(part, dict)] if isinstance(value, list) else []


def _texts(value: Any) -> list[str]:
    return [str(part) for part in (value if isinstance(value, list) else [value]) if part]


def _warnings(result: Json) -> list[tuple[str, bool]]:
    """Each message, and whether it is about the set-up rather than the hardware."""
    stated = result.get("warnings")
    found = []
    for warning in filter(None, stated if isinstance(stated, list) else [stated]):
        parts = warning if isinstance(warning, dict) else {"warning": warning}
        text = " ".join(str(parts.get("warning") or parts.get("warnings") or "").split())
        error_id = parts.get("error_id")
        is_set_up = parts.get("error_severity") == _SET_UP_SEVERITY or (
            error_id in _SET_UP_IDS
            if isinstance(error_id, int)
            else bool(_SET_UP_WORDS.search(text))
        )
        found.append((excerpt(text, MAX_ERROR_CHARS), is_set_up))
    return found


def _gpus(result: Json) -> list[int | None]:
    """None stands for the node as a whole, its CPUs and its switches."""
    if str(result.get("entity_group", "GPU")).upper() != "GPU":
        return [None]
    stated = next((result[key] for key in ("entity_id", "gpu_id", "gpu_ids") if key in result), "")
    indices = [int(text) for text in re.findall(r"(?<![-.\d])\d{1,4}(?!\d)", str(stated))]
    return [index for index in indices if index <= _MAX_GPU_INDEX] or [None]


def _results(diagnostic: Json) -> Iterator[Fact]:
    for category in _objects(diagnostic.get("test_categories")):
        for test in _objects(category.get("tests")):
            name = str(test.get("name") or category.get("category") or "unnamed")
            rows = [row for result in _objects(test.get("results")) for row in _rows(name, result)]
            # DCGM 4 puts here what it cannot pin on one GPU.
            for summary in _objects([test.get("test_summary")]):
                whole = next(_rows(name, summary))
                if whole["status"] not in {row["status"] for row in rows} and (
                    whole["errors"] or not any(row["errors"] for row in rows)
                ):
                    rows.append(whole)
            yield from rows
    if error := diagnostic.get("runtime_error"):
        text = excerpt(str(error), MAX_ERROR_CHARS)
        yield {
            "test": "start",
            "gpu_index": None,
            "status": "misconfigured",
            "errors": [text],
        } | _NO_FIGURES


def _rows(test: str, result: Json) -> Iterator[Fact]:
    warnings = _warnings(result)
    status = _STATUSES.get(str(result.get("status", "")).strip().lower()[:4], "incomplete")
    if status == "failed" and warnings and all(is_set_up for _, is_set_up in warnings):
        status = "misconfigured"
    info = " ".join(_texts(result.get("info")))
    gpus = _gpus(result)
    matches = {name: re.search(pattern, info) for name, pattern in _FIGURES.items()}
    figures = {name: float(match[1]) for name, match in matches.items() if match and len(gpus) == 1}
    for gpu in gpus:
        yield {
            "test": test,
            "gpu_index": gpu,
            "status": status,
            "errors": [text for text, _ in warnings if text][:MAX_ERRORS],
            "measures": list(figures),
            "figures": list(figures.values()),
        }


def _device_ids(outer: Json) -> str:
    entities = (
        e for g in _objects(outer.get("entity_groups")) for e in _objects(g.get("entities"))
    )
    ids = {*_texts(outer.get("gpu device ids")), *(str(e.get("device_id")) for e in entities)}
    return ", ".join(sorted(ids))


def _run_rows(diagnostic: Json, outer: Json, nth: int, reading: Reading) -> list[Fact]:
    path = reading.source.name
    names = (outer.get(key) for key in ("hostname", "host", "node", "node_name"))
    hosts = [name for name in names if isinstance(name, str) and is_host(name)][:1]
    time_us = time_in_path(path, reading.times)
    for key in ("timestamp", "time", "date"):
        with suppress(InputError):
            time_us = reading.times.epoch_us(str(outer.get(key, "")))
    parts = (diagnostic, outer, *_objects([outer.get("metadata")]))
    version = next((part["version"] for part in parts if "version" in part), "unknown")
    shared = {
        # Two healthy nodes can print the very same text.
        "check_id": check_id(hosts or path, time_us, nth, diagnostic),
        "tool": NAME,
        "time": time_us,
        "hosts": hosts,
        "error_hosts": [],
        # Figures can be compared only on one model of GPU, and DCGM's workloads change.
        "setup": f"{_device_ids(outer) or check_id(path)}, DCGM {version}",
    }
    rows = sorted(_results(diagnostic), key=lambda row: _GRAVITY.index(row["status"]))
    return list({(row["test"], row["gpu_index"]): row | shared for row in rows}.values())


def recognises(source: Source) -> bool:
    head = source.head_text
    return any(f'"{root}"' in head for root in _ROOTS) and (
        '"test_categories"' in head or '"runtime_error"' in head
    )


def read(reading: Reading) -> Frames:
    rows: list[Fact] = []
    for host, text in _by_host(reading.source.read_text()).items():
        runs = (run for document in _documents(text) for run in _runs(document, {"host": host}))
        for nth, (diagnostic, outer) in enumerate(runs):
            rows += _run_rows(diagnostic, outer, nth, reading)
    reading.records = len(rows)
    reading.require_records("result of a test")
    return {CHECK_RUNS: CHECK_RUNS.from_rows(rows)}


FORMAT = Format(NAME, recognises, read)
