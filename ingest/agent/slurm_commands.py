"""Ask sacct, scontrol and sinfo, and read their answers. None of them escapes a user's text."""

import os
import re
import secrets
from collections import Counter
from contextlib import suppress
from functools import cache
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.hosts import expand_hosts
from flopledger.ingest.agent.commands import output_of
from flopledger.ingest.agent.state import AgentError
from flopledger.ingest.parsing.job_labels import comment_labels
from flopledger.ingest.schedulers.outages import Outage
from flopledger.ingest.schedulers.slurm_values import held_gpus, outage_state

_FIELDS = (
    *("cluster", "jobid", "jobidraw", "user", "account", "state", "submit", "start", "end"),
    *("nodelist", "alloctres", "reqtres", "exitcode", "comment"),
)
_TIMEOUT_S = 600
_NODE_LINE = re.compile(r"^ +Nodes=(\S+) CPU_IDs=.* GRES(?:_IDX)?=(\S*)", re.MULTILINE)


def _ask(*command: str) -> str:
    # A user's own defaults for these tools must not narrow or reshape their answers.
    ignored = ("SACCT_", "SINFO_", "SCONTROL_", "SLURM_CLUSTERS")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(ignored)}
    # Under `fed_display` they would answer for the federation's other clusters too.
    environment |= {"SACCT_LOCAL": "1", "SINFO_LOCAL": "1", "SCONTROL_LOCAL": "1"}
    return output_of(command, _TIMEOUT_S, environment | {"SLURM_TIME_FORMAT": "%s", "TZ": "UTC0"})


def configuration() -> dict[str, str]:
    return dict(re.findall(r"^(\w+) *= *(.*)", _ask("scontrol", "show", "config"), re.MULTILINE))


def accounting(*selection: str) -> list[dict[str, str]]:
    """One record for each attempt. Times in `selection` are UTC."""
    delimiter = f"<{secrets.token_hex(8)}>"
    options = ("--allocations", "--duplicates", "--parsable", "--noheader", "--noconvert")
    layout = (f"--delimiter={delimiter}", f"--format={','.join(_fields())}")
    return split_records(_ask("sacct", *options, *layout, *selection), delimiter, _fields())


def is_too_much(error: AgentError) -> bool:
    """Past slurmdbd's MaxQueryTimeRange, or the largest answer that it can send."""
    return bool(re.search("Too wide of a date range|result exceeds size limit", str(error)))


@cache
def _fields() -> tuple[str, ...]:
    """FailedNode came with 23.02, and sacct refuses a field that it does not know."""
    return (*_FIELDS, "failednode") if "FailedNode" in _ask("sacct", "--helpformat") else _FIELDS


def split_records(
    text: str, delimiter: str, fields: tuple[str, ...] = _FIELDS
) -> list[dict[str, str]]:
    *cells, rest = (cell.strip() for cell in text.split(delimiter))
    width = len(fields)
    if rest or len(cells) % width:
        raise AgentError(f"sacct's answer is not whole records of {width} fields")
    return [
        dict(zip(fields, cells[at : at + width], strict=True)) for at in range(0, len(cells), width)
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
    try:
        indices, held = held_gpus(lines)
        detail["hosts"] = sorted({host for hosts, _ in lines for host in expand_hosts(hosts)})
    except InputError:
        return detail
    if not held.number:
        # A job that has ended keeps its node lines, but without their GPUs.
        is_cpu_job = line("JobState").startswith("RUNNING") or line("JOB_GRES") == "(null)"
        return detail | ({"gpus": 0} if is_cpu_job and "gpu" not in line("JOB_GRES") else {})
    return detail | {"gpu_indices": indices, "gpus": held.number, "gpu_model": held.model}


def nodes_and_topology() -> str:
    """Under a flat topology, some versions take the second question for an error."""
    answer = _ask("scontrol", "--all", "show", "node")
    with suppress(AgentError):
        answer += "\n\n" + _ask("scontrol", "show", "topology")
    return answer


def node_outages() -> dict[str, Outage]:
    return parse_nodes(_ask("sinfo", "--all", "--Node", "--noheader", "--format=%N|%T|%H|%E"))


def parse_nodes(text: str) -> dict[str, Outage]:
    """A node is listed once for each of its partitions. One that is powered down is not out."""
    outages = {}
    for node, state, since, reason in re.findall(r"^([\w.-]+)\|(\S+)\|(\S*)\|(.*)", text, re.M):
        if kind := outage_state(state):
            since_s = int(since) if since.isdecimal() else None
            outages[node] = Outage(node, kind, reason.strip(), since_s)
    return outages
