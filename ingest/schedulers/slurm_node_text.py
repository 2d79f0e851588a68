"""Nodes, switches and blocks in the controller's `Key=value` text."""

import re

from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.schedulers import slurm_nodes
from flopledger.ingest.schedulers.slurm_controller import Entry
from flopledger.ingest.schedulers.slurm_jobs import Record
from flopledger.ingest.schedulers.slurm_nodes import Node, Place
from flopledger.ingest.schedulers.slurm_values import Gpus, gres_gpus, tres_gpus

KINDS = ("nodename", "switchname", "blockname")
_SEEN = ("lastbusytime", "slurmdstarttime", "boottime")


class NodeText:
    def __init__(self, clock: TimeReader) -> None:
        self.nodes: list[Node] = []
        self.places: list[Place] = []
        """What the topology says of them."""
        self._clock = clock
        self._defaults: Record = {}

    def add(self, entry: Entry) -> None:
        pairs = _configured(entry)
        if entry.kind == "nodename" and pairs["nodename"].upper() == "DEFAULT":
            self._defaults |= pairs
        elif entry.kind == "nodename":
            self.nodes += slurm_nodes.each_of(_node(self._defaults | pairs, self._clock))
        # scontrol lists the nodes under every switch, but only a leaf's are on it.
        elif "switches" not in pairs and pairs.get("level", "0") == "0":
            level = "switch" if entry.kind == "switchname" else "nvlink_domain"
            self.places += slurm_nodes.topology(level, pairs[entry.kind], pairs.get("nodes", ""))


def _configured(entry: Entry) -> Record:
    """A configuration file has comments and quotes, and scontrol's own output a CPULoad."""
    if "cpuload" in (pairs := entry.pairs()):
        return pairs
    entry.lines = [re.sub(r'\s#.*|\\$|"', "", line) for line in entry.lines]
    return entry.pairs()


def _node(pairs: Record, clock: TimeReader) -> Node:
    reason, since = slurm_nodes.unsigned(pairs.get("reason", ""))
    gpus = gres_gpus(pairs["gres"]) if "gres" in pairs else Gpus()
    if not gpus.number and (tracked := tres_gpus(pairs.get("cfgtres", ""))).number:
        gpus = tracked
    times_s = (slurm_nodes.time_s(pairs[key], clock) for key in _SEEN if key in pairs)
    features = (pairs.get(key, "") for key in ("availablefeatures", "features", "feature"))
    # A configuration's State is only how the node starts out.
    is_shown = not {"cpuload", "cpualloc", "boottime"}.isdisjoint(pairs) or bool(since)
    return Node(
        name=pairs["nodename"],
        state=pairs.get("state") if is_shown else None,
        reason=reason,
        since_s=slurm_nodes.time_s(since, clock),
        seen_s=max(filter(None, times_s), default=None),
        hostname=pairs.get("nodehostname", ""),
        instance=pairs.get("instanceid", ""),
        gpus=gpus,
        features=",".join(features),
    )
