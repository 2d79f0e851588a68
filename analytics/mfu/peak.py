"""The peak that a job's MFU is measured against: its GPU's, at its precision."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from flopledger.core.gpus import Gpu, custom_gpus, find_gpu
from flopledger.core.options import PRECISIONS, Options

# Lowest first, because a mixed recipe such as `bf16_with_mxfp8_mixed` has the peak of its lowest.
_PRECISION_WORDS = {
    "fp4": r"fp4|float4|e2m1",
    "fp8": r"fp8|float8|e4m3|e5m2",
    "bf16": r"bf16|bfloat16",
    "fp16": r"fp16|float16|^16\b|^half$",
    "tf32": r"tf32|tfloat32",
}


@dataclass
class Peak:
    gpu_model: str | None = None
    gpu: Gpu | None = None
    tflops: float | None = None
    source: str | None = None
    precision: str | None = None
    is_assumed: bool = False
    notes: list[str] = field(default_factory=list)


def find_peak(settings: Mapping[str, str], options: Options, seen_models: list[str]) -> Peak:
    stated = settings.get("gpu_model")
    custom = custom_gpus(options.custom_gpus)
    # A driver's name tells PCIe from SXM; a scheduler's seldom does.
    if len({(gpu.name if (gpu := find_gpu(name, custom)) else name) for name in seen_models}) == 1:
        stated = seen_models[0]
    peak = Peak(gpu_model=options.gpu or stated)
    peak.gpu = find_gpu(peak.gpu_model, custom) if peak.gpu_model else None
    written = (options.precision or settings.get("precision", "")).lower()
    named = (name for name, words in _PRECISION_WORDS.items() if re.search(words, written))
    peak.precision = next(named, written or None)
    if options.peak_tflops:
        peak.tflops, peak.source = options.peak_tflops, "--peak-tflops"
    elif not peak.gpu_model:
        what = "The job's GPUs differ in model" if seen_models else "No input names the GPU"
        peak.notes.append(f"{what}, so there is no MFU: pass --gpu (such as --gpu H100).")
    elif not peak.gpu:
        peak.notes.append(
            f"No dense peak is known for the GPU {peak.gpu_model!r}, so there is no MFU: "
            "pass --peak-tflops or a known name as --gpu, or add a [[custom_gpu]] to the settings."
        )
    else:
        _look_up(peak, peak.gpu)
    return peak


def _look_up(peak: Peak, gpu: Gpu) -> None:
    if peak.precision is None:
        usual = (name for name in ("bf16", "fp16", *PRECISIONS) if name in gpu.peaks_tflops)
        peak.precision, peak.is_assumed = next(usual), True
        peak.notes.append(
            f"No input states the precision, so MFU is against the {peak.precision.upper()} peak; "
            "pass --precision if it was another."
        )
    peak.tflops = gpu.peaks_tflops.get(peak.precision)
    if peak.tflops:
        peak.source = gpu.source
    else:
        known = "|".join(name for name in PRECISIONS if name in gpu.peaks_tflops)
        peak.notes.append(
            f"No {peak.precision} peak is known for the {gpu.name}, so there is no MFU: "
            f"pass --precision {known}, or --peak-tflops."
        )


def impossible_mfu_note(mfu: float, precision: str | None) -> str:
    return (
        f"An MFU of {mfu:.0%} is impossible: the job used a lower precision than "
        f"{precision or 'that of the peak'}, or the GPU, its count or the model is wrong."
    )
