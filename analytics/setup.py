"""Settle what a job ran, and on what, from its flags, its attempts and its side files."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from flopledger.analytics.assembly.model import Attempt, Job
from flopledger.core.errors import ModelError
from flopledger.core.gpus import Gpu, find_gpu
from flopledger.core.models import Model, find_preset, from_hugging_face, from_megatron
from flopledger.core.options import PRECISIONS, Options

_PRECISION_NAMES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "mxfp8": "fp8",
    "nvfp4": "fp4",
    "mxfp4": "fp4",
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


def job_settings(job: Job) -> dict[str, str]:
    settings = dict(job.settings)
    for attempt in job.attempts:
        settings |= attempt.settings
    return settings


def whole_setting(settings: Mapping[str, str], name: str) -> int | None:
    text = settings.get(name, "").removesuffix(".0")
    return int(text) or None if text.isdecimal() and len(text) < 11 else None


def gpu_counts(
    attempt: Attempt, job: Job, options: Options, seen: int | None
) -> tuple[int | None, int | None]:
    """GPUs held, and GPUs that the trainer ran on. A scheduler's count is the bill, so it wins."""
    logged = whole_setting(job.settings | attempt.settings, "gpus")
    if (held := attempt.allocated_gpus) is not None:
        return held, min(logged or held, held)
    held = options.gpus or logged or seen
    return held, held


def find_model(settings: Mapping[str, str], options: Options) -> Model:
    if options.model_config:
        return from_hugging_face(options.model_config)
    name = options.model or settings.get("model")
    if name and (preset := find_preset(name)):
        return preset
    if "hidden_size" in settings:
        return from_megatron(settings)
    if "model_config" in settings:
        return from_hugging_face(settings["model_config"])
    raise ModelError(
        f"there is no preset for the model {name!r}" if name else "no input names the model"
    )


def find_peak(settings: Mapping[str, str], options: Options, seen_models: list[str]) -> Peak:
    stated = settings.get("gpu_model")
    # A driver's name tells PCIe from SXM; a scheduler's seldom does.
    if len({(gpu.name if (gpu := find_gpu(name)) else name) for name in seen_models}) == 1:
        stated = seen_models[0]
    peak = Peak(gpu_model=options.gpu or stated)
    peak.gpu = find_gpu(peak.gpu_model) if peak.gpu_model else None
    written = (options.precision or settings.get("precision", "")).lower()
    peak.precision = _PRECISION_NAMES.get(written, written) or None
    if options.peak_tflops:
        peak.tflops, peak.source = options.peak_tflops, "--peak-tflops"
    elif not peak.gpu_model:
        what = "The job's GPUs differ in model" if seen_models else "No input names the GPU"
        peak.notes.append(f"{what}, so there is no MFU: pass --gpu (such as --gpu H100).")
    elif not peak.gpu:
        peak.notes.append(
            f"No dense peak is known for the GPU {peak.gpu_model!r}, so there is no MFU: "
            "pass --peak-tflops, or a known name as --gpu."
        )
    else:
        _look_up(peak, peak.gpu)
    return peak


def _look_up(peak: Peak, gpu: Gpu) -> None:
    if peak.precision is None:
        peak.precision, peak.is_assumed = "bf16" if "bf16" in gpu.peaks_tflops else "fp16", True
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
