"""Dense peak throughput of GPUs. Sparse peaks, which are twice these, never belong here."""

import re
from dataclasses import dataclass

from flopledger.core.options import PRECISIONS

_ML_ENGINEERING = "stas00/ml-engineering@744d01e, compute/accelerator/README.md"
_LIGHTNING = "Lightning-AI/pytorch-lightning@7f0c343, fabric/utilities/throughput.py"
_COMPOSER = "mosaicml/composer@6405188, composer/callbacks/speed_monitor.py"
_TORCHTITAN = "pytorch/torchtitan@b5bcd76, torchtitan/tools/utils.py"


@dataclass(frozen=True)
class Gpu:
    name: str
    peaks_tflops: dict[str, float]
    source: str
    tensor_clock_mhz: float | None = None
    """The clock at which the peak holds, where it is known."""


def _gpu(name: str, source: str, *peaks_tflops: float | None, mhz: float | None = None) -> Gpu:
    known = {p: peak for p, peak in zip(PRECISIONS, peaks_tflops, strict=False) if peak}
    return Gpu(name, known, source, mhz)


# Peaks in TFLOP/s, in the order tf32, bf16, fp16, fp8, fp4.
GPUS = (
    _gpu("V100", _LIGHTNING, None, None, 125, mhz=1530),
    _gpu("V100 PCIe", _LIGHTNING, None, None, 112, mhz=1370),
    _gpu("V100S", _LIGHTNING, None, None, 130),
    _gpu("A10", _COMPOSER, 62.5, 125, 125, mhz=1695),
    _gpu("A100", _ML_ENGINEERING, 156, 312, 312, mhz=1410),
    _gpu("L4", _LIGHTNING, 60, 121, 121, 242, mhz=2040),
    _gpu("L40S", _ML_ENGINEERING, 183, 362, 362, 733, mhz=2520),
    _gpu("H20", _TORCHTITAN, None, 148, 148),
    _gpu("H100", _ML_ENGINEERING, 494.5, 989, 989, 1979, mhz=1830),
    _gpu("H100 PCIe", _ML_ENGINEERING, 378, 756, 756, 1513, mhz=1620),
    _gpu("H100 NVL", _LIGHTNING, 417.5, 835.5, 835.5, 1671),
    _gpu("H200", _ML_ENGINEERING, 494.5, 989, 989, 1979, mhz=1830),
    _gpu("H200 NVL", _LIGHTNING, 420, 836, 836, 1671),
    _gpu("GH200", _ML_ENGINEERING, 494.5, 989, 989, 1979),
    _gpu("B200", _ML_ENGINEERING, 1125, 2250, 2250, 4500, 9000),
    _gpu("B300", _ML_ENGINEERING, 1125, 2250, 2250, 4500),
    _gpu("GB200", _ML_ENGINEERING, 1250, 2500, 2500, 5000, 10000),
    _gpu("GB300", _ML_ENGINEERING, 1250, 2500, 2500, 5000, 15000),
    # One die of the card, because each die is a device and a rank.
    _gpu("MI250X", _TORCHTITAN, None, 191.5, 191.5),
    _gpu("MI300X", _ML_ENGINEERING, 653.7, 1300, 1300, 2610),
    _gpu("MI325X", _ML_ENGINEERING, 653.7, 1300, 1300, 2610),
    _gpu("MI355X", _ML_ENGINEERING, None, 2500, 2500, 5000, 10100),
)

# A virtual GPU or MIG slice has an unknown share of its board; these boards have unlisted peaks.
_NOT_THE_LISTED_BOARD = re.compile(r"\bgrid\b|\bmig\b|\dg\.\d+gb|sxm3|a100.sxm.64gb")


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))


def find_gpu(name: str) -> Gpu | None:
    """Match whole words, so that B200 is not found in GB200, nor A10 in A100."""
    if _NOT_THE_LISTED_BOARD.search(name.lower()):
        return None
    words = _words(name)
    matches = [gpu for gpu in GPUS if _words(gpu.name) <= words]
    if len({gpu.name.split()[0] for gpu in matches}) != 1:
        return None
    return max(matches, key=lambda gpu: len(gpu.name))
