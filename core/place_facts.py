"""What sources say of who is where. `core.places` answers questions from these rows."""

from enum import StrEnum

from flopledger.core.frames import ID, INT, TEXT, TIME, Table


class Named(StrEnum):
    """What a row's `name` is the name of."""

    SLURM_NODE = "slurm_node"
    KUBERNETES_NODE = "kubernetes_node"
    POD = "pod"  # as its processes see their host name; `pod` is namespace/name
    HOSTNAME = "hostname"  # what a node's own processes call it, where that is not its name
    NODE = "node"  # of a scheduler that an event table does not name
    MACHINE = "machine"  # in the user's inventory, which outranks what schedulers say
    GPU = "gpu"  # as in the view `gpus`
    PROCESS = "process"  # `name` is the host name that it saw; `pid` uses `gpu_index`


# From `start` to `end`, `name` is on the machine `host`. A null time is an open end, and an empty
# `host` is the name itself. `stay` tells apart two stays on one host: rows that share it merge.
PLACE_FACTS = Table(
    "place_facts",
    {
        "stream": ID,
        "kind": TEXT,
        "name": TEXT,
        "host": TEXT,
        "stay": INT,
        "start": TIME,
        "end": TIME,
        "cluster": TEXT,
        "pod": TEXT,
        "rack": TEXT,
        "switch": TEXT,
        "nvlink_domain": TEXT,
        "gpus": INT,
        "gpu_model": TEXT,
        "gpu": TEXT,
        "gpu_index": INT,
        "pid": INT,
    },
)
