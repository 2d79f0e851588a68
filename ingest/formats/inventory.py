"""The user's own table of machines: their racks, GPUs, and names in each scheduler."""

import re
from collections.abc import Iterator
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.frames import Frames
from flopledger.core.hosts import expand_hosts, short_host
from flopledger.core.place_facts import PLACE_FACTS, Named
from flopledger.ingest.parsing import tables
from flopledger.ingest.parsing.place_records import parse_place
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.parsing.values import is_blank
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source

_SPELLINGS = {
    "host": "host hosts hostname host_name machine server node node_name",
    "rack": "rack rack_id rack_name",
    "switch": "switch leaf leaf_switch",
    "nvlink_domain": "nvlink_domain clique block",
    "slurm_node": "slurm_node slurm_name",
    "kubernetes_node": "kubernetes_node k8s_node",
    "pod": "pod",
    "gpus": "gpus gpu_count",
    "gpu_model": "gpu_model gpu_type",
    "gpu_uuid": "gpu_uuid uuid",
    "gpu_index": "gpu_index index",
    "cluster": "cluster",
    "time": "since from",
    "end": "until to",
}
_COLUMNS = {spelt: name for name, spellings in _SPELLINGS.items() for spelt in spellings.split()}
_TELLING = {"rack", "switch", "nvlink_domain", "slurm_node", "kubernetes_node", "gpus"}
_OF_THE_MACHINE = ("rack", "switch", "nvlink_domain", "gpus", "gpu_model")
_NAME = re.compile(r"[\w.:/-]+")


def _is_inventory(titles: list[str]) -> bool:
    """It comes after the tables of readings, which can have these columns too."""
    spelt = {tables.column_name(title) for title in titles}
    names = {_COLUMNS.get(name) for name in spelt}
    is_only_ours = None not in names and len(names) > 1
    is_a_record = not spelt.isdisjoint(("time", "timestamp", "job", "job_id", "jobid"))
    return "host" in names and not is_a_record and (is_only_ours or not _TELLING.isdisjoint(names))


def recognises(source: Source) -> bool:
    return not source.head.startswith((b"{", b"[")) and bool(
        tables.find_header(source, _is_inventory)
    )


def read(reading: Reading) -> Frames:
    layout = tables.find_header(reading.source, _is_inventory)
    assert layout
    # Of `host` and `node`, the first spelling above is meant.
    meant = {
        _COLUMNS[spelt]: layout.names.index(spelt)
        for spelt in reversed(_COLUMNS)
        if spelt in layout.names
    }
    used = set(meant.values())
    if unused := [title for at, title in enumerate(layout.titles) if title and at not in used]:
        reading.warn(f"these columns are not used: {', '.join(unused)}")
    rows: list[dict[str, Any]] = []
    for line, cells in tables.rows(reading, layout):
        try:
            fields = {name: cells[at] for name, at in meant.items() if not is_blank(cells[at])}
            if fields.get("host", "").lower() in ("total", "sum"):
                continue
            rows += list(_places(fields, reading.times))
            reading.records += 1
        except InputError as error:
            reading.skip(line, error)
        reading.limit_expansion(len(rows), line)
    reading.require_records("machines")
    return {PLACE_FACTS: PLACE_FACTS.from_rows(rows).unique(maintain_order=True)}


def _names(fields: dict[str, str], column: str) -> list[str]:
    names = expand_hosts(fields.get(column, ""))
    if bad := next((name for name in names if not _NAME.fullmatch(name)), None):
        raise InputError(f"{bad[:40]!r} is not a name for a {column}")
    return names


def _places(fields: dict[str, str], times: TimeReader) -> Iterator[dict[str, Any]]:
    if not (hosts := _names(fields, "host")):
        raise InputError("the row has no host")
    common = {name: fields.get(name) for name in ("cluster", "time", "end")}
    if "end" in fields and times.epoch_us(fields["end"]) < times.epoch_us(fields.get("time", "0")):
        raise InputError("until is before since")

    def place(kind: Named, name: str, host: str, **more: object) -> dict[str, Any]:
        under = host if short_host(host) != short_host(name) else None
        return parse_place(common | {"kind": kind, "name": name, "host": under} | more, times)

    for host in hosts:
        yield place(Named.MACHINE, host, host, **{n: fields.get(n) for n in _OF_THE_MACHINE})
    kinds = {"slurm_node": Named.SLURM_NODE, "kubernetes_node": Named.KUBERNETES_NODE}
    for column, kind in (kinds | {"pod": Named.POD, "gpu_uuid": Named.GPU}).items():
        if not (names := _names(fields, column)):
            continue
        if len(hosts) not in (1, len(names)):
            raise InputError(f"{len(names)} names in {column} for {len(hosts)} hosts")
        for name, host in zip(names, hosts * len(names) if len(hosts) == 1 else hosts, strict=True):
            if kind is Named.POD:
                yield place(kind, name.rpartition("/")[2], host, pod=name)
            else:
                gpu_index = fields.get("gpu_index") if kind is Named.GPU else None
                yield place(kind, name, host, gpu_index=gpu_index)


FORMAT = Format("inventory", recognises, read)
