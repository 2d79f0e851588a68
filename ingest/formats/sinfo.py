"""Slurm's `sinfo` as text: its own layouts, and any `--format` that names the nodes."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from flopledger.core.errors import InputError
from flopledger.core.frames import Frames
from flopledger.ingest.parsing.tables import split_line
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.schedulers import slurm_nodes
from flopledger.ingest.schedulers.slurm_nodes import Node
from flopledger.ingest.schedulers.slurm_values import Gpus, gres_gpus
from flopledger.ingest.source import Source, plain_line

_NAMES = {"NODELIST", "HOSTNAMES"}
_TELLING = {"STATE", "GRES", "REASON", "AVAIL_FEATURES", "FEATURES", "NODES(A/I/O/T)", "AVAIL"}
_TITLE = r"[A-Z][A-Z_:]*(?:\([A-Z/]+\))?"
_SPACED = ("REASON", "COMMENT", "OS", "EXTRA")
_STATE = re.compile(
    r"(?i)alloc|block|boot|cloud|comp|down|drain|drng|fail|fut|idle|inval|maint|mix|no_?resp"
    r"|not_resp|npc|perf|plan|plnd|pow|reboot|res|unk"
)
_DATE_LINE = re.compile(r"\w{3} \w{3} +\d+ [\d:]+ (\S+ )?\d{4}\s*")


class _Header(NamedTuple):
    names: list[str]
    delimiter: str | None
    starts: list[int]


def _header(line: str) -> _Header | None:
    titles = list(re.finditer(_TITLE, line[:4096]))
    names = [title[0] for title in titles]
    if _NAMES.isdisjoint(names) or _TELLING.isdisjoint(names) or "JOBID" in names:
        return None
    joints = {joint.strip(' "') for joint in re.split(_TITLE, line)} - {""}
    if len(joints) > 1 or any(re.search(r"\w", joint) for joint in joints):
        return None
    delimiter = joints.pop() if joints else None
    if delimiter:
        names = [cell.strip(' "') for cell in line.split(delimiter)]
    return _Header(names, delimiter, [title.start() for title in titles])


def recognises(source: Source) -> bool:
    return any(map(_header, plain_line(source.head_text).split("\n", 30)[:30]))


def read(reading: Reading) -> Frames:
    listed = slurm_nodes.Listed(reading)
    for line, header, text, seen_s in _rows(reading):
        try:
            nodes = slurm_nodes.each_of(_node(_cells(text, header), seen_s, reading))
        except InputError as error:
            reading.skip(line, error)
            continue
        reading.records += 1
        listed.add(nodes, line)
    reading.require_records("nodes")
    return slurm_nodes.facts(listed.nodes, [], reading)


def _rows(reading: Reading) -> Iterator[tuple[int, _Header, str, int | None]]:
    header, seen_s = None, None
    for line, text in reading.source.lines():
        if found := _header(text):
            header = found
        elif _DATE_LINE.fullmatch(text):  # `sinfo --long` begins with it
            seen_s = slurm_nodes.time_s(text, reading.times)
        elif header and text.strip(f" {header.delimiter or ''}") and not _is_no_row(text):
            yield line, header, text, seen_s


def _is_no_row(text: str) -> bool:
    """A cluster's heading, or a partition that has no nodes."""
    return text.startswith("CLUSTER: ") or bool(re.search(r"\s0\s+n/a\s*$", text))


def _cells(text: str, header: _Header) -> dict[str, str]:
    names, delimiter = header.names, header.delimiter
    cells = text.split(delimiter)
    if delimiter and len(delimiter) == 1 and '"' in text:
        cells = split_line(text, delimiter)
    if delimiter and len(cells) == len(names) + 1 and not cells[-1].strip():
        cells.pop()
    surplus = len(cells) - len(names)
    if surplus > 0 and (spaced := [names.index(name) for name in _SPACED if name in names]):
        end = spaced[0] + surplus + 1
        cells[spaced[0] : end] = [(delimiter or " ").join(cells[spaced[0] : end])]
    elif surplus < 0 and not delimiter and len(text) > header.starts[-2]:
        # A field is empty, or `--Format` left no space after a full one.
        ends = [*header.starts[1:], len(text)]
        cells = [text[start:end] for start, end in zip(header.starts, ends, strict=True)]
    if len(cells) != len(names):
        raise InputError(f"{len(cells)} fields where the header has {len(names)}")
    # `--format=%all` has STATE twice, and the later one is in full.
    return {name: cell.strip() for name, cell in zip(names, cells, strict=True)}


def _node(cells: dict[str, str], seen_s: int | None, reading: Reading) -> Node:
    name = cells.get("NODELIST") or cells.get("HOSTNAMES", "")
    if not re.fullmatch(r"[\w.,\[\]-]+", name):
        raise InputError(f"{name[:40]!r} is not a list of nodes")
    if not _STATE.match(cells.get("STATE") or "idle"):
        raise InputError(f"{cells['STATE'][:40]!r} is not a node's state")
    # `sinfo -R` lists the nodes that are out, but does not say in which way.
    is_listing_reasons = "REASON" in cells and "TIMESTAMP" in cells
    is_out = is_listing_reasons and cells["REASON"].lower() != "none"
    return Node(
        name=name,
        state=cells.get("STATE") or ("down" if is_out else None),
        reason=cells.get("REASON", ""),
        since_s=slurm_nodes.time_s(cells.get("TIMESTAMP", ""), reading.times),
        seen_s=seen_s,
        hostname=cells.get("HOSTNAMES", ""),
        gpus=_gpus(cells["GRES"]) if "GRES" in cells else Gpus(),
        features=cells.get("AVAIL_FEATURES") or cells.get("FEATURES", ""),
        cluster=cells.get("CLUSTER", "").replace("N/A", ""),
    )


def _gpus(gres: str) -> Gpus:
    """sinfo cuts a field to its width with no mark, and `gpu:a1` is not one GPU."""
    is_cut = re.search(r"(^|,)gpu(:[^:,(]*[^\d:,(][^:,(]*)?:?$", gres)
    return Gpus() if is_cut else gres_gpus(gres)


FORMAT = Format("sinfo", recognises, read)
