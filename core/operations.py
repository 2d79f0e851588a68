"""One name for each collective operation, whoever spelt it, and the sizes of element types."""

import re
from functools import lru_cache

SEND, RECV, BATCH = "Send", "Recv", "SendRecv"
P2P = (SEND, RECV, BATCH)
ROOTED = ("Broadcast", "Reduce", "Gather", "Scatter")
"""One member can finish these without the others, so its progress proves nothing about them."""
SAME_INPUT = ("AllReduce", "Broadcast", "Reduce")
"""Every member must pass as many elements to these."""

# Longer names first: each is looked for in the letters of a name such as `_ALLGATHER_BASE`.
_NAMES = (
    *("ReduceScatter", "AllReduce", "AllGather", "AllToAll", "Barrier"),
    *(BATCH, SEND, RECV, *ROOTED),
)
_BITS = re.compile(r"(?:float|int|uint|complex)(\d+)")
_NAMED_BYTES = {
    **dict.fromkeys(("bool", "byte", "char", "signed char", "unsigned char"), 1),
    **dict.fromkeys(("half", "short", "short int"), 2),
    **dict.fromkeys(("float", "int", "unsigned int"), 4),
    **dict.fromkeys(("double", "long", "long int", "long long", "complexfloat"), 8),
    "complexdouble": 16,
}
NCCL_TYPE_BYTES = (1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1)
"""By the number of an ncclDataType_t."""


@lru_cache(maxsize=1024)
def nccl_name(spelt: str) -> str:
    letters = re.sub(r"[^a-z]", "", spelt.lower())
    # PyTorch's batch of sends and receives has no other name.
    if letters == "coalesced":
        return BATCH
    return next((name for name in _NAMES if name.lower() in letters), spelt)


@lru_cache(maxsize=256)
def element_bytes(dtype: str) -> int | None:
    name = dtype.lower().rpartition("::")[2].removeprefix("torch.")
    bits = _BITS.search(name)
    return max(int(bits[1]) // 8, 1) if bits else _NAMED_BYTES.get(name)
