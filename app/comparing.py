"""`compare`: find the runs that each argument names, and set them side by side."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import click
import polars as pl

from flopledger.analytics.comparison.compare import compare
from flopledger.analytics.comparison.sides import Side
from flopledger.app.analysis.analyst import analyse_all
from flopledger.app.importing import import_with_warnings
from flopledger.app.printing import print_document
from flopledger.core.errors import FlopledgerError, StoreError
from flopledger.core.options import Options
from flopledger.core.results import JOBS, STEPS
from flopledger.dashboards.document import plain
from flopledger.dashboards.text.comparison import render_comparison
from flopledger.sql.connection import public_name
from flopledger.sql.store import Store, open_store
from flopledger.sql.temporary import temporary_store

_Runs = tuple[pl.DataFrame, pl.DataFrame]
"""Jobs, and their steps."""


def compare_sets(
    names: Sequence[str], location: str, options: Options, threshold: float | None, *, as_json: bool
) -> None:
    ids = [name for name in names if name != "-" and not os.path.exists(name)]  # noqa: PTH110
    found = _from_store(ids, location, options) if ids else {}
    found |= {name: _from_path(name, options) for name in dict.fromkeys(names) if name not in found}
    if len(names) == 1:
        sides = _split(names[0], *found[names[0]])
    else:
        sides = [Side(n, *found[name]) for n, name in zip(_labels(names), names, strict=True)]
    if len(sides) == 1 and (threshold is not None or not sides[0].only("benchmark")):
        raise click.UsageError("there is nothing to compare it with: give a second run")
    document = plain(compare(sides, threshold))
    print_document(document, as_json, partial(render_comparison, document))
    if threshold is not None and document["is_regression"] is not False:
        raise FlopledgerError(
            f"a run is more than {threshold * 100:g}% slower than the baseline"
            if document["is_regression"]
            else "--threshold cannot be checked, as a run has no timed step after its warm-up"
        )


def compare_stored(store: Store, job_ids: Sequence[str]) -> dict[str, Any]:
    jobs, steps = (store.read_job_rows(view, job_ids) for view in (JOBS, STEPS))
    if absent := [job_id for job_id in job_ids if job_id not in jobs["job_id"]]:
        raise FlopledgerError(f"the store has no job {absent[0]!r}")
    sides = [Side(one, jobs.filter(pl.col("job_id") == one), steps) for one in job_ids]
    return dict(plain(compare(sides, None)))


def _from_path(name: str, options: Options) -> _Runs:
    """In a store of its own, or one run would be taken for a restart of another."""
    with temporary_store() as store:
        import_with_warnings(store, [Path(name)], options)
        results = analyse_all(store)
    jobs = results[JOBS]
    if jobs.is_empty():
        raise FlopledgerError(f"no run was found in {name}")
    # Stray telemetry or a scheduler's other jobs would make every mean of the set unknown.
    trained = jobs.filter(pl.col("steps") > 0)
    return jobs if trained.is_empty() else trained, results[STEPS]


def _from_store(names: Sequence[str], location: str, options: Options) -> dict[str, _Runs]:
    overrides = replace(options, job=None, tz=None, columns=None)
    try:
        with open_store(location) as store:
            results = analyse_all(store, overrides) if overrides != Options() else None
            jobs = results[JOBS] if results else store.read_view(JOBS)
            chosen = {name: _matching(name, jobs["job_id"].to_list(), location) for name in names}
            every = [job_id for ids in chosen.values() for job_id in ids]
            steps = results[STEPS] if results else store.read_job_rows(STEPS, every)
    except StoreError as error:
        raise FlopledgerError(f"{names[0]!r} is not a file, and as a job's id: {error}") from None
    return {n: (jobs.filter(pl.col("job_id").is_in(ids)), steps) for n, ids in chosen.items()}


def _matching(name: str, job_ids: Sequence[str], location: str) -> list[str]:
    if name in job_ids:
        return [name]
    matched = []
    for pattern in name.split(","):
        if not (own := [i for i in job_ids if i == pattern or fnmatchcase(i, pattern)]):
            raise FlopledgerError(
                f"{pattern!r} is neither a file nor a job in the store {public_name(location)}"
            )
        matched += own
    return matched


def _split(name: str, jobs: pl.DataFrame, steps: pl.DataFrame) -> list[Side]:
    """A side for each job, but one for all the MLPerf results of a folder."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for job_id, benchmark, inputs in jobs.select("job_id", "benchmark", "inputs").iter_rows():
        folders = [Path(path).parent for path in inputs if not path.endswith(".json")]
        key = (str(folders[0]), benchmark) if benchmark and folders else (job_id, "")
        groups[key].append(job_id)
    # Numbers sort by their value, so that run-9 comes before run-10.
    keys = sorted(groups, key=lambda key: re.sub(r"\d+", lambda n: n[0].zfill(20), key[0]))
    labels = _labels([key[0] for key in keys] if len(keys) > 1 else [name])
    return [
        Side(label, jobs.filter(pl.col("job_id").is_in(groups[key])), steps)
        for label, key in zip(labels, keys, strict=True)
    ]


def _labels(names: Sequence[str]) -> list[str]:
    """Without the folders that all of them are in."""
    texts = [name.encode(errors="replace").decode().rstrip("/") or "/" for name in names]
    shared = os.path.commonprefix(texts).rfind("/") + 1  # noqa: RUF071
    return [text[shared:] or text for text in texts]
