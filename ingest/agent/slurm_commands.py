"""Ask sacct, scontrol and sinfo, and read their answers. None of them escapes a user's text."""

import os
import re
import secrets
from collections import Counter
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.hosts import expand_gpu_indices, expand_hosts
from flopledger.ingest.agent.commands import output_of
from flopledger.ingest.agent.outages import Outage
from flopledger.ingest.agent.state import AgentError
from flopledger.ingest.parsing.job_labels import comment_labels

_FIELDS = (
    *("cluster", "jobid", "jobidraw", "user", "account", "state", "submit", "start", "end"),
    *("nodelist", "alloctres", "reqtres", "comment"),
)
_NODE_LINE = re.compile(r"^ +Nodes=(\S+) CPU_IDs=.* GRES(?:_IDX)?=(\S*)", re.MULTILINE)
_GPU_ENTRY = re.compile(r"(?:^|,)gpu(?::([^,(]*?))??(?::\d+)?\(IDX:([\d,-]+)\)")
_OUT_OF_SERVICE = {"down": "DOWN", "drain": "DRAIN", "fail": "FAIL", "inval": "INVALID"}


def _ask(*command: str) -> str:
    # A user's own defaults for these tools must not narrow or reshape their answers.
    ignored = ("SACCT_", "SINFO_", "SCONTROL_", "SLURM_CLUSTERS")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(ignored)}
    return output_of(command, 600, environment | {"SLURM_TIME_FORMAT": "%s", "TZ": "UTC0"})


def configuration() -> dict[str, str]:
    return dict(re.findall(r"^(\w+) *= *(.*)", _ask("scontrol", "show", "config"), re.MULTILINE))


def accounting(*selection: str) -> list[dict[str, str]]:
    """One record for each attempt. Times in `selection` are UTC."""
    delimiter = f"<{secrets.token_hex(8)}>"
    options = ("--allocations", "--duplicates", "--parsable", "--noheader", "--noconvert")
    layout = (f"--delimiter={delimiter}", f"--format={','.join(_FIELDS)}")
    return split_records(_ask("sacct", *options, *layout, *selection), delimiter)


def split_records(text: str, delimiter: str) -> list[dict[str, str]]:
    *cells, rest = (cell.strip() for cell in text.split(delimiter))
    width = len(_FIELDS)
    if rest or len(cells) % width:
        raise AgentError(f"sacct's answer is not whole records of {width} fields")
    return [
        dict(zip(_FIELDS, cells[at : at + width], strict=True))
        for at in range(0, len(cells), width)
    ]


def controller_jobs() -> dict[str, dict[str, Any]]:
    return parse_jobs(_ask("scontrol", "--all", "--details", "show", "job"))


def parse_jobs(text: str) -> dict[str, dict[str, Any]]:
    """By raw id, what only the controller knows. It forgets minutes after a job ends."""
    pieces = re.split(r"^JobId=(\d+) ", text, flags=re.MULTILINE)
    seen = Counter(pieces[1::2])
    # A name with a newline can pass for another job's entry, and then neither is believed.
    entries = zip(pieces[1::2], pieces[2::2], strict=True)
    return {raw_id: _detail(entry) if seen[raw_id] == 1 else {} for raw_id, entry in entries}


def _detail(entry: str) -> dict[str, Any]:
    def line(name: str) -> str:
        found = re.search(rf"^ +{name}=(.*)", entry, re.MULTILINE)
        return found[1].strip() if found else ""

    detail: dict[str, Any] = {
        "start": line("StartTime").partition(" ")[0],
        "labels": comment_labels(line("Comment")),
        "logs": sorted({line("StdOut"), line("StdErr")} - {"", "/dev/null"}),
    }
    if not (lines := _NODE_LINE.findall(entry)):
        return detail
    entries = [(hosts, *gpus) for hosts, gres in lines for gpus in _GPU_ENTRY.findall(gres)]
    indices = ";".join(f"{hosts}:{numbers}" for hosts, _, numbers in entries)
    try:
        held = expand_gpu_indices(indices)
        detail["hosts"] = sorted({host for hosts, _ in lines for host in expand_hosts(hosts)})
    except InputError:
        return detail
    if not held:
        # A job that has ended keeps its node lines, but without their GPUs.
        is_cpu_job = line("JobState").startswith("RUNNING") or line("JOB_GRES") == "(null)"
        return detail | ({"gpus": 0} if is_cpu_job and "gpu" not in line("JOB_GRES") else {})
    kinds = {kind for _, kind, _ in entries if not kind.isdigit()}
    return detail | {
        "gpu_indices": indices,
        "gpus": sum(map(len, held.values())),
        "gpu_model": kinds.pop() or None if len(kinds) == 1 else None,
    }


def node_outages() -> dict[str, Outage]:
    return parse_nodes(_ask("sinfo", "--all", "--Node", "--noheader", "--format=%N|%T|%H|%E"))


def parse_nodes(text: str) -> dict[str, Outage]:
    """A node is listed once for each of its partitions. One that is powered down is not out."""
    outages = {}
    for node, state, since, reason in re.findall(r"^([\w.-]+)\|(\S+)\|(\S*)\|(.*)", text, re.M):
        kind = next((kind for word, kind in _OUT_OF_SERVICE.items() if state.startswith(word)), "")
        if kind:
            since_s = int(since) if since.isdecimal() else None
            outages[node] = Outage(node, kind, reason.strip(), since_s)
    return outages
