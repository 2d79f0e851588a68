"""One SQL file for each view. They hold no data, so all are made anew after any migration.

A file may use `SHORT_HOST(name)` and `IS_CURRENT_RUN`, for `short_host_sql` and `current_among`.
A comment has a line to itself and is not indented: only those are taken out before a view is made.
A view whose comment begins with "Internal." is no part of the public contract.
"""

import re
from functools import cache
from graphlib import TopologicalSorter
from importlib import resources

from flopledger.core.shelf import Kind

_SHORT_HOST = re.compile(r"SHORT_HOST\(((?:[^()]|\([^()]*\))+)\)")
_READS = re.compile(r"\b(?:FROM|JOIN) (\w+)")


def short_host_sql(name: str) -> str:
    """SQL: a host's name as `nodes` has it, by the rule of `core.hosts.short_host`."""
    return f"if(match({name}, '^[0-9]+[.]'), {name}, lowerUTF8(splitByChar('.', {name})[1]))"


def current_among(condition: str = "1") -> str:
    """SQL: a row of results is of its job's current run. `condition` narrows the jobs."""
    # Matching a hash of the two takes a third of the time of matching the pair.
    key = "cityHash64(job_id, run)"
    return f"{key} IN (SELECT {key} FROM result_pointers FINAL WHERE {condition})"


def shelved(kind: Kind) -> str:
    """SQL: what the jobs that are on the shelf have under that kind of key."""
    column = "low" if kind is Kind.STREAM else "name"
    return (
        f"SELECT {column} FROM shelf_keys WHERE kind = '{kind}' AND {current_among('is_shelved')}"
    )


@cache
def definitions() -> dict[str, str]:
    """Each view's statement, after those of the views that it reads."""
    files = sorted(resources.files(__name__).iterdir(), key=lambda file: file.name)
    texts = {
        file.name.removesuffix(".sql"): _expanded(file.read_text(encoding="utf-8"))
        for file in files
        if file.name.endswith(".sql")
    }
    reads = {name: sorted(texts.keys() & _READS.findall(text)) for name, text in texts.items()}
    return {name: texts[name] for name in TopologicalSorter(reads).static_order()}


def public_views() -> list[str]:
    return sorted(name for name, text in definitions().items() if "COMMENT 'Internal." not in text)


def _expanded(text: str) -> str:
    code = re.sub(r"(?m)^--.*\n", "", text).replace("IS_CURRENT_RUN", current_among())
    return _SHORT_HOST.sub(lambda call: short_host_sql(call[1]), code).strip()
