"""Which GPU a series is about, and who held it, from labels as any exporter spells them."""

import re
from collections.abc import Mapping
from typing import NamedTuple

# Each part of a GPU's identity, with its labels or columns in order of preference.
_LABELS = {
    "uuid": "uuid gpu_uuid",
    "host": "hostname host node node_name nodename kubernetes_node k8s_node_name host_name "
    "instance",
    "index": "gpu index gpu_index gpu_id gpu_idx device",
    "pci": "pci_bus_id gpu_bus_id",
    "serial": "serial_number",
    "model": "modelname model_name gpu_model gpu_name card_series productname name model "
    "card_model",
    "slice": "gpu_i_id",
    "profile": "gpu_i_profile",
    "partition": "gpu_partition_id",
    "partitioning": "gpu_compute_partition_type",
    "pod": "pod pod_name",
    "namespace": "namespace pod_namespace",
    "job": "hpc_job job_id",
    "clock_type": "clock_type",
    "counted_xid": "xid",
}
_NAMES = {part: names.split() for part, names in _LABELS.items()}
# In a table, `xid` is a column of readings.
IDENTITY_NAMES = frozenset(
    prefix + name for names in _NAMES.values() for name in names for prefix in ("", "exported_")
) - {"xid"}
# amd_smi_exporter gives the index in a label that is named after the metric.
_AMD_SMI_INDEX = re.compile(r"gpu_(use_percent|power|current_temperature|[sm]clk)")
_NO_VALUE = re.compile(r"<<<.*>>>|\[[^\]]*\]|N/?A")
_NIL_UUID = re.compile(r"(GPU-)?[0-]+")
_EXPORTER = re.compile(r"(dcgm|metrics)-exporter")
_LOOPBACK = re.compile(r"localhost(\..*)?|127\.[\d.]+|\[::1\]|0\.0\.0\.0")
_ADDRESS = re.compile(r"[\d.]+|\[.*\]")


class Device(NamedTuple):
    """A GPU, or one slice of it, as one series describes it."""

    gpu: str
    uuid: str | None
    host: str | None
    index: int | None  # type: ignore[assignment]
    pci: str | None
    model: str | None
    slice: str
    slice_size: int | None
    """A MIG slice's compute units, of the board's seven."""
    holder: str | None
    """The pod or Slurm job that the exporter says was using it."""
    is_secondary: bool
    """An AMD partition other than the first, which reports zero for the board's activity."""
    clock_type: str | None
    counted_xid: int | None


def identify(labels: Mapping[str, str], origin: str) -> Device:
    """`labels` have lower-case names. `origin` stands in for a host that is not stated."""
    stated = {name: text for name, text in labels.items() if text and not _NO_VALUE.fullmatch(text)}
    # Where Prometheus has a label of its own, it renames the exporter's.
    if "exported_pod" in stated and _EXPORTER.search(stated.get("pod", "")):
        stated.pop("namespace", None)
    stated |= {k.removeprefix("exported_"): v for k, v in stated.items() if "exported_" in k}
    if "productname" in labels and (own := next(filter(_AMD_SMI_INDEX.fullmatch, stated), None)):
        stated["gpu"] = stated[own]
    part = {
        part: next((stated[name] for name in names if name in stated), None)
        for part, names in _NAMES.items()
    }
    uuid, place = part["uuid"], part["index"]
    if place and place.startswith("GPU-"):
        uuid, place = uuid or place, None
    index = _whole(r"\D*(\d{1,6})(\.0)?", place)
    host = _host(stated)
    # With no host, one file for each node is the only safe reading.
    node = host if host and not _LOOPBACK.fullmatch(host) else origin
    place = part["pci"] or (place if index is None else str(index)) or part["serial"] or "0"
    gpu = uuid if uuid and not _NIL_UUID.fullmatch(uuid) else f"{node}/{place}"
    partition = None
    if part["serial"] and (part["partitioning"] or "").lower() in ("dpx", "tpx", "qpx", "cpx"):
        # Each partition has an index of its own; only the serial number names the board.
        gpu, partition = f"{node}/{part['serial']}", part["partition"]
    is_secondary = partition not in (None, "0")
    return Device(
        gpu=gpu,
        uuid=None if is_secondary else uuid,
        host=host,
        index=None if is_secondary else index,
        pci=part["pci"],
        model=part["model"],
        slice=(part["slice"] or partition or "").removesuffix(".0"),
        slice_size=_whole(r"(?:\dc\.)?([1-9])g\..*", part["profile"]),
        holder=_holder(part["pod"], part["namespace"], part["job"]),
        is_secondary=is_secondary,
        clock_type=part["clock_type"],
        counted_xid=_whole(r"(\d{1,3})", part["counted_xid"]),
    )


def names_a_gpu(labels: Mapping[str, str]) -> bool:
    own = {name for part in ("uuid", "index", "pci", "serial") for name in _NAMES[part]}
    return any(name in own or _AMD_SMI_INDEX.fullmatch(name) for name in labels)


def _whole(pattern: str, text: str | None) -> int | None:
    match = re.fullmatch(pattern, text or "")
    return int(match[1]) if match else None


def _host(stated: Mapping[str, str]) -> str | None:
    """A real name is better than the exporter's pod, an address or `localhost`, in that order."""
    hosts = [re.sub(r":\d+$", "", stated[name]) for name in _NAMES["host"] if name in stated]
    return min(
        hosts,
        key=lambda host: (
            bool(_LOOPBACK.fullmatch(host)),
            bool(_ADDRESS.fullmatch(host)),
            bool(_EXPORTER.search(host)),
        ),
        default=None,
    )


def _holder(pod: str | None, namespace: str | None, job: str | None) -> str | None:
    if job or not pod or _EXPORTER.search(pod):
        return job
    return f"{namespace}/{pod}" if namespace else pod
