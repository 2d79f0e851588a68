"""Dense peak throughput of GPUs. Sparse peaks, which are twice these, never belong here."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.options import PRECISIONS

_ML_ENGINEERING = "stas00/ml-engineering@744d01e, compute/accelerator/README.md"
_LIGHTNING = "Lightning-AI/pytorch-lightning@7f0c343, fabric/utilities/throughput.py"
_COMPOSER = "mosaicml/composer@6405188, composer/callbacks/speed_monitor.py"
_TORCHTITAN = "pytorch/torchtitan@b5bcd76, torchtitan/tools/utils.py"
_NANOCHAT = "karpathy/nanochat@03eb9dc, nanochat/common.py"
_DGXC = "NVIDIA/dgxc-benchmarking@841f546, README.md"
_MI350X = "pytorch/torchtitan, pull 4779; FP8 is twice BF16, and FP4 four times"
_VERL = "volcengine/verl@b178a3c, verl/utils/flops_counter.py"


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
    _gpu("T4", _LIGHTNING, None, None, 65),
    _gpu("A10", _COMPOSER, 62.5, 125, 125, mhz=1695),
    _gpu("A30", _NANOCHAT, None, 165, 165),
    _gpu("A40", _LIGHTNING, 74.8, 149.7, 149.7),
    _gpu("A6000", _TORCHTITAN, None, 154.85, 154.85),
    _gpu("A100", _ML_ENGINEERING, 156, 312, 312, mhz=1410),
    _gpu("A800", f"{_NANOCHAT}; beyond BF16, as the A100", 156, 312, 312, mhz=1410),
    _gpu("L4", _LIGHTNING, 60, 121, 121, 242, mhz=2040),
    _gpu("L40", _LIGHTNING, 90.5, 181, 181),
    _gpu("L40S", _ML_ENGINEERING, 183, 362, 362, 733, mhz=2520),
    _gpu("H20", f"{_TORCHTITAN}; TF32 is half of BF16, and FP8 twice", 74, 148, 148, 296),
    _gpu("H100", _ML_ENGINEERING, 494.5, 989, 989, 1979, mhz=1830),
    _gpu("H100 PCIe", _ML_ENGINEERING, 378, 756, 756, 1513, mhz=1620),
    _gpu("H100 NVL", _LIGHTNING, 417.5, 835.5, 835.5, 1671),
    _gpu("H800", f"{_VERL}; beyond BF16, as the H100", 494.5, 989, 989, 1979),
    _gpu("H800 PCIe", f"{_NANOCHAT}; beyond BF16, as the H100 PCIe", 378, 756, 756, 1513),
    _gpu("H200", _ML_ENGINEERING, 494.5, 989, 989, 1979, mhz=1830),
    _gpu("H200 NVL", _LIGHTNING, 420, 836, 836, 1671),
    _gpu("GH200", _ML_ENGINEERING, 494.5, 989, 989, 1979),
    _gpu("B200", _ML_ENGINEERING, 1125, 2250, 2250, 4500, 9000),
    _gpu("B300", f"{_ML_ENGINEERING}; FP4 from {_DGXC}", 1125, 2250, 2250, 4500, 13500),
    _gpu("GB200", _ML_ENGINEERING, 1250, 2500, 2500, 5000, 10000),
    _gpu("GB300", _ML_ENGINEERING, 1250, 2500, 2500, 5000, 15000),
    # With FP32 accumulation, which training uses and which halves these boards' rate.
    _gpu("RTX 3090", _NANOCHAT, None, 71, 71),
    _gpu("RTX 4090", _NANOCHAT, None, 165.2, 165.2),
    _gpu("RTX 5090", _NANOCHAT, None, 209.5, 209.5),
    # One die of the card, because each die is a device and a rank.
    _gpu("MI250", f"{_ML_ENGINEERING}; half of a card", None, 181, 181),
    _gpu("MI250X", _TORCHTITAN, None, 191.5, 191.5),
    _gpu("MI300A", _NANOCHAT, None, 980.6, 980.6),
    _gpu("MI300X", _ML_ENGINEERING, 653.7, 1300, 1300, 2610),
    _gpu("MI325X", _ML_ENGINEERING, 653.7, 1300, 1300, 2610),
    _gpu("MI350X", _MI350X, None, 2300, 2300, 4600, 9200),
    _gpu("MI355X", _ML_ENGINEERING, None, 2500, 2500, 5000, 10100),
    _gpu("TPU v4", _ML_ENGINEERING, None, 275),
    _gpu("TPU v5e", _ML_ENGINEERING, None, 197),
    _gpu("TPU v5p", _ML_ENGINEERING, None, 459),
    _gpu("TPU v6e", _ML_ENGINEERING, None, 918, None, 918),
)

# What drivers and schedulers print, and the listed name that it stands for.
_SPELLINGS = (
    (r"\bpg509 2[01]0\b", "a100"),
    (r"(?<=\d)(sxm|pcie|nvl)", r" \1"),
    (r"\brtx(?=\d)", "rtx "),
    (r"\bpci e\b", "pcie"),
    (r"\b(h200) pcie\b", r"\1 nvl"),
    (r"\b(nvl\b.*) pcie\b|\bpcie (.*\bnvl)\b", r"\1\2"),  # an NVL is a PCIe card
    (r"\b(mi325|mi355)\b", r"\1x"),
    (r"\btpu(?=v\d)", "tpu "),
    (r"\b(tpu )?trillium\b", "tpu v6e"),
    (r"\b(v[56]) lite\b", r"\1e"),
)
# A virtual GPU or a partition has an unknown share of its board; the rest have unlisted peaks.
_NOT_THE_LISTED_BOARD = re.compile(
    r"\b(grid|mig|[cdq]px|\dg \d+gb|\d+[cq]|sxm3|a100 sxm 64gb|h800 nvl|active|laptop|ti)\b"
    r"|090 d\b"
)


@lru_cache(maxsize=1024)
def _words(name: str) -> str:
    text = " ".join(re.findall(r"[a-z0-9]+", name.lower()))
    for pattern, listed in _SPELLINGS:
        text = re.sub(pattern, listed, text)
    return text


def find_gpu(name: str, custom: Sequence[Gpu] = ()) -> Gpu | None:
    """Match whole words, so that B200 is not found in GB200, nor A10 in A100."""
    text = _words(name)
    words = set(text.split())
    listed = () if _NOT_THE_LISTED_BOARD.search(text) else GPUS
    names = [(gpu, set(_words(gpu.name).split())) for gpu in (*custom, *listed)]
    matches = [(gpu, own) for gpu, own in names if own <= words]
    # `H100 PCIe` hides `H100`; two names that are left make the text ambiguous.
    closest = [(gpu, own) for gpu, own in matches if not any(own < other for _, other in matches)]
    if closest and (closest[0][0] in custom or all(own == closest[0][1] for _, own in closest)):
        return closest[0][0]
    return None


def gpu_name_covers(general: str, name: str) -> bool:
    """`H100` covers `H100 PCIe`, and `H100 SXM` covers what its driver calls `H100 80GB HBM3`."""
    if set(_words(general).split()) <= set(_words(name).split()):
        return True
    listed = find_gpu(general)
    sizes = [set(re.findall(r"(\d+) ?gb?\b", _words(text))) for text in (general, name)]
    return (
        listed is not None and listed is find_gpu(name) and (not all(sizes) or sizes[0] == sizes[1])
    )


def custom_gpus(tables_json: str | None) -> list[Gpu]:
    """From the `[[custom_gpu]]` tables of a settings file."""
    return [_custom_gpu(table) for table in json.loads(tables_json or "[]")]


def _custom_gpu(table: Mapping[str, Any]) -> Gpu:
    name = table.get("name")
    if not isinstance(name, str) or not _words(name):
        raise InputError("a [[custom_gpu]] has no name")
    numbers = {key: value for key, value in table.items() if key not in ("name", "source")}
    peak_keys = {f"{precision}_tflops": precision for precision in PRECISIONS}
    for key, value in numbers.items():
        if key not in (*peak_keys, "tensor_clock_mhz"):
            known = ", ".join(("name", *peak_keys, "tensor_clock_mhz", "source"))
            raise InputError(f"the custom GPU {name!r} has a key {key!r}; the keys are {known}")
        if type(value) not in (int, float) or not 0.001 <= value <= 1e6:
            raise InputError(
                f"the custom GPU {name!r} has {key} = {value!r}, not a number from 0.001 to 1e6"
            )
    peaks = {precision: numbers[key] for key, precision in peak_keys.items() if key in numbers}
    if not peaks:
        raise InputError(f"the custom GPU {name!r} has no peak, such as bf16_tflops")
    source = str(table.get("source") or "the settings file")
    return Gpu(name, peaks, source, numbers.get("tensor_clock_mhz"))
