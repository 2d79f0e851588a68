"""The driver's Xid lines, as `journalctl -k -o short-iso` prints them."""

import polars as pl

from flopledger.simulator.formats.inspector import pids
from flopledger.simulator.formats.lines import frame_of
from flopledger.simulator.formats.megatron_log import stamp
from flopledger.simulator.run import Run

_MESSAGES = {
    48: "An uncorrectable double bit error (DBE) has been detected on GPU in the framebuffer.",
    74: "NVLink: fatal error detected on link 4",
    79: "GPU has fallen off the bus.",
    95: "Uncontained: FBHUB. RST: Yes, D-RST: No",
    119: "Timeout after 6s of waiting for RPC response from GPU0 GSP!",
}


def lines(run: Run) -> pl.DataFrame:
    cluster, rows = run.cluster, []
    for attempt in run.attempts:
        if not (failure := attempt.failure) or not failure.xid:
            continue
        rank, seats = failure.planted.ranks[0], attempt.launch.seats
        gpu, host = int(seats.gpus[rank]), cluster.host_names[seats.hosts[rank]]
        address, time_s = f"PCI:0000:{cluster.pci_bus(gpu):02x}:00", attempt.stopped_s + 1
        prefix = f"{stamp(time_s, '%Y-%m-%dT%H:%M:%S+00:00')} {host} kernel: NVRM:"
        process = f"pid={pids(attempt)[rank]}, name=python"
        texts = (
            f"{prefix} GPU at {address}: {cluster.gpu_uuid(gpu)}",
            f"{prefix} Xid ({address}): {failure.xid}, {process}, {_MESSAGES[failure.xid]}",
        )
        rows += [(f"kernel/{host}.log", host, time_s, text) for text in texts]
    return frame_of(rows)
