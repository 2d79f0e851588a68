"""What each Xid means, who is likely at fault, and what to do.

The codes and the kind of remedy follow NVIDIA's Xid catalogue as of October 2025.
"""

from enum import StrEnum
from typing import NamedTuple


class Blame(StrEnum):
    HARDWARE = "hardware"  # the GPU, its firmware, its driver or its node
    APPLICATION = "application"
    UNKNOWN = "unknown"


class Severity(StrEnum):
    INFO = "info"  # nothing to do on the node
    WARNING = "warning"  # it can run, and needs a look
    CRITICAL = "critical"  # take it out of service


class Meaning(NamedTuple):
    title: str
    blame: Blame
    severity: Severity
    action: str
    stops_work: bool
    """The process on the GPU dies or hangs."""
    is_echo: bool = False
    """It follows from another error, which explains it."""


def critical(title: str, action: str) -> Meaning:
    return Meaning(title, Blame.HARDWARE, Severity.CRITICAL, action, stops_work=True)


def degraded(title: str, action: str, *, stops_work: bool = False) -> Meaning:
    return Meaning(title, Blame.HARDWARE, Severity.WARNING, action, stops_work)


def _program(title: str, action: str = "") -> Meaning:
    action = action or "Rerun under compute-sanitizer to find the kernel at fault."
    action += " Suspect the GPU only if other programs fail on it too."
    return Meaning(title, Blame.APPLICATION, Severity.INFO, action, stops_work=True)


def _either(title: str, action: str = "") -> Meaning:
    action = action or "Restart the job. If it recurs on this GPU, run `dcgmi diag -r 3`."
    return Meaning(title, Blame.UNKNOWN, Severity.WARNING, action, stops_work=True)


def _notice(title: str) -> Meaning:
    action = "Nothing, unless it keeps recurring on this GPU."
    return Meaning(title, Blame.UNKNOWN, Severity.INFO, action, stops_work=False)


_RESET = "Reset the GPU; if it recurs, have the GPU replaced."
_RESET_SOON = "Reset the GPU between jobs, so that the faulty part stays out of use."
_FIRMWARE = "Reset the GPU or reboot the node; if it recurs, update the driver and firmware."
_LINK = "Reset the node's GPUs and switches together; if it recurs, have the baseboard checked."
_WATCH = "Run `dcgmi diag -r 3` when the node is next idle."

OFF_BUS = critical(
    "the GPU fell off the PCIe bus",
    "Power-cycle the node; if it recurs, have the GPU's seating, power and cooling checked.",
)
DOUBLE_BIT = critical("a memory error that ECC could not correct", _RESET)
SINGLE_BITS = degraded("memory errors corrected at a high rate", _WATCH)
REMAP_PENDING = degraded("a faulty memory row waits to be remapped", _RESET_SOON)
REMAP_FAILED = critical("a faulty memory row could not be remapped", "Have the GPU replaced.")
CLEANUP_XID = 45
_RECOVERY_XID = 154
_NVLINK_5_XIDS = range(144, 151)
_COPY_ENGINES = (39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136))
_MEDIA_ENGINES = (60, 68, 82, 83, 84, 86, 88, 89, *range(96, 106), 139, 142)

XIDS: dict[int, Meaning] = {
    **dict.fromkeys(_COPY_ENGINES, _either("a copy engine failed")),
    **dict.fromkeys(_MEDIA_ENGINES, _either("a video or image engine failed")),
    **dict.fromkeys(_NVLINK_5_XIDS, degraded("an NVLink error that the link survived", _WATCH)),
    8: _either("the GPU stopped taking work from a channel"),
    11: _program("a malformed command stream"),
    13: _program("a kernel ran an illegal instruction or went out of range"),
    25: _program("an illegal command stream"),
    31: _program("a kernel touched memory that it does not own"),
    32: _either(
        "commands reached the GPU corrupted",
        "Restart the job. If other programs meet it too, have the PCIe link checked.",
    ),
    37: _notice("a firmware error that the driver handled"),
    38: _notice("the firmware's watchdog fired"),
    43: _program("the GPU stopped a program that had faulted"),
    44: _notice("a fault while switching contexts"),
    CLEANUP_XID: _notice("the driver cleaned up after another error or a killed process")._replace(
        is_echo=True
    ),
    46: critical("the GPU stopped responding", _RESET),
    48: DOUBLE_BIT,
    54: critical("the GPU has no auxiliary power", "Have its power cables checked."),
    56: _notice("a display engine error"),
    61: _either("a microcontroller in the GPU hit a breakpoint"),
    62: critical("a microcontroller in the GPU halted", _FIRMWARE),
    63: REMAP_PENDING,
    64: REMAP_FAILED,
    66: _notice("the driver made an illegal access"),
    67: _notice("the driver made an illegal access"),
    69: _program("the graphics engine was given an invalid method"),
    74: critical("an NVLink failed", _LINK),
    78: critical("a virtual GPU could not start", "Install matching host and guest drivers."),
    79: OFF_BUS,
    80: _either("data reached the GPU corrupted"),
    92: SINGLE_BITS,
    93: _notice("the GPU's InfoROM has passed its limit of writes"),
    94: degraded(
        "an uncorrectable memory error that was confined to one program",
        f"Restart the job. {_RESET_SOON}",
        stops_work=True,
    ),
    95: critical("an uncorrectable memory error that reached every program on the GPU", _RESET),
    106: _notice("a test message from the management controller"),
    107: _notice("a test message from the management controller"),
    109: _either(
        "a context switch timed out",
        "Reset the GPU. If it follows one program from node to node, look for a kernel that "
        "never ends.",
    ),
    110: critical("a security fault in the GPU", _FIRMWARE),
    119: critical("the GPU's system processor (GSP) stopped answering", _FIRMWARE),
    120: critical("the GPU's system processor (GSP) crashed", _FIRMWARE),
    121: degraded("corrected errors on the link between CPU and GPU", _WATCH),
    136: critical("a link failed to train", _LINK),
    137: _program("an illegal access to a peer GPU over NVLink"),
    140: critical("a memory error from which the driver could not recover", _RESET),
    141: _notice("an error on CUDA's fast path"),
    143: critical("the GPU failed to initialise", _FIRMWARE),
    151: critical("confidential computing could not rotate its keys", "Restart the machine."),
    152: _notice("an address fault in the deep learning accelerator"),
    153: _notice("a timeout in the deep learning accelerator"),
    _RECOVERY_XID: _notice("the driver changed the recovery it asks for")._replace(is_echo=True),
    155: critical("software took an NVLink down", _LINK),
    156: degraded("a faulty unit waits to be retired", _RESET_SOON),
    157: degraded("a faulty unit had no spare, so the GPU is slower", "Have the GPU replaced."),
    158: critical("a fatal timeout in the GPU", _RESET),
    159: _either("an error on the coherent link to the CPU")._replace(is_echo=True),
    160: degraded("a faulty memory channel waits to be retired", _RESET_SOON),
    161: degraded("a faulty memory channel had no spare", "Have the GPU replaced."),
    162: _notice("power smoothing came back on"),
    163: _notice("power smoothing went off"),
    164: degraded("the power-smoothing circuit is nearly worn out", "Plan to replace the GPU."),
    165: degraded("the power-smoothing circuit is worn out", "Plan to replace the GPU."),
    166: _either("confidential traffic came before its link was encrypted"),
    167: critical("a fatal PCIe timeout", OFF_BUS.action),
    168: critical("errors in the GPU's write-protected memory", _RESET),
    169: critical("a microcontroller in the GPU halted", _FIRMWARE),
    170: _either("an interrupt in confidential mode"),
    171: DOUBLE_BIT._replace(title="an uncorrectable error in DRAM", is_echo=True),
    172: DOUBLE_BIT._replace(title="an uncorrectable error in SRAM", is_echo=True),
}


def xid_meaning(code: int, *, says_fatal: bool = False) -> Meaning:
    """For a few codes, only the rest of the line says whether the work can go on."""
    if says_fatal and code in _NVLINK_5_XIDS:
        return critical("an NVLink failed", _LINK)
    if says_fatal and code == CLEANUP_XID:
        return XIDS[code]._replace(stops_work=True)
    if says_fatal and code == _RECOVERY_XID:
        title = "the driver asks for a reset or a reboot"
        return critical(title, "Do as its line says.")._replace(is_echo=True)
    unlisted = "Look the code up in NVIDIA's Xid catalogue."
    return XIDS.get(code) or _either("an error that flopledger does not know", unlisted)


def sxid_meaning(*, says_fatal: bool) -> Meaning:
    """An NVSwitch's line states its own severity, which differs by code and by generation."""
    if says_fatal:
        return critical("a fatal NVSwitch error", _LINK)
    return degraded("an NVSwitch error that the switch survived", _WATCH)
