"""torchtitan's log, from 2024 to now. It prints no step time, so its timestamps are the timer."""

import math
import re
from collections.abc import Iterator

from flopledger.core.facts import Kind
from flopledger.ingest.parsing import launcher
from flopledger.ingest.parsing.logs import COUNT, fact, figure, log_format, setting
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.parsing.values import real
from flopledger.ingest.reading import Fact

# Not `validate step:`, nor the `final step:` summary of some forks.
_STEP = re.compile(rf"step:(?<![a-z] step:) +{COUNT} +loss: *(\S+) .{{0,300}}?\b[tw]ps: *([\d,]+)")
_TFLOPS = re.compile(r"tflops: *([\d,.]+) ")
_MFU = re.compile(r"mfu: *([\d.]+)%")
_OLD_MESH = re.compile(r"Building \d-D device mesh with \[[^\]]*\], \[([\d, ]{0,60})\]")
_MESH = re.compile(r"Building device mesh with parallelism: (.*)")
# Expert parallelism reuses the GPUs of these.
_DEGREE = re.compile(r"\b(?:pp|dp_replicate|dp_shard|cp|tp)=(\d{1,7})")
_BUILDING = re.compile(r"Building [\w.-]+ [\w.-]+ with \w*Args\((.*)")
_ARGUMENT = re.compile(r"\b([a-z_]+)=([\d.]{1,12}|None|True|False)[,)]")
_MODEL = re.compile(r"Model ([\w.-]+ [\w.-]+) size: ([\d,]{1,20}) total parameters")
_LOOP = re.compile(rf"Training starts at step {COUNT}")
_LOADED = re.compile(
    rf"Loading the checkpoint (?:at step |from .{{0,1000}}\bstep-){COUNT}/?\.?\s*$"
)
_RESTORED = re.compile(r"Finished loading the checkpoint in (\d{1,7}\.\d+) seconds")
_SAVING = re.compile(
    r"(?:Saving|Staging) the checkpoint(?: \(or staging|\.\s*$)"
    rf"|Saving a .{{1,80}} at last step, step {COUNT}"
)
_SAVED = re.compile(r"Finished (?:saving|staging) the checkpoint|Last step checkpoint completed in")
_VALIDATED = re.compile(rf"validate step: +{COUNT} +loss")
_COMPLETED = re.compile(r"INFO - Training completed\s*$")
_RECOMPUTE = re.compile(r"Applied (?i:(full|selective))\w* activation checkpointing")
_SETTINGS = {
    "gpu_model": re.compile(r"(?:CUDA|GPU|XPU) capacity: (.{1,80}?)(?: \(\d+\))? with [\d.]+GiB"),
    "lora_rank": re.compile(rf"LoRA training active with rank={COUNT}"),
}
_SIZES = {
    "global_batch": re.compile(rf"global batch size {COUNT}"),
    "seq_len": re.compile(rf"(?:sequence|maximum context) length {COUNT}"),
    "total_steps": re.compile(rf"total steps {COUNT}"),
    "tokens_per_step": re.compile(rf"{COUNT} tokens per train step"),
}
_PEAK = re.compile(r"Peak FLOPS used for computing MFU: (\d\.\d+e\+\d\d)")
_SWITCHES = {
    "fallback to A100": ("printed_peak_is_fallback", "True"),
    "Mixed precision training is disabled": ("torchtitan.mixed_precision", "False"),
    "Swapped to Float8Linear layers": ("precision", "fp8"),
    "Float8 training active": ("precision", "fp8"),
    "Float8 tensorwise scaled training active": ("precision", "fp8"),
    "LoRA training active": ("lora", "True"),
}
_WORTH_A_LOOK = re.compile(
    r"Building |Model |Train|checkpoint|validate |capacity: |Peak |Mixed |Float8|LoRA "
)


def parse_line(text: str, times: TimeReader) -> Iterator[Fact]:
    if "ps: " in text and (match := _STEP.search(text)):
        loss = real(match[2], "the loss")
        tflops, mfu = _TFLOPS.search(text), _MFU.search(text)
        yield launcher.step(
            text[: match.start()],
            times,
            int(match[1]),
            loss=None if loss < 0 else loss,  # a pipeline stage that has no loss prints -1
            tokens_per_s=figure(match[3]) if text[match.end() :].startswith(" ") else None,
            tflops=figure(tflops and tflops[1]),
            mfu=figure(mfu and mfu[1], 0.01),
        )
        if not launcher.shows_an_end(text):
            return
    elif len(text) < 10_000 and _WORTH_A_LOOK.search(text):
        yield from _settings(text)
        for event in _events(text):
            yield event | {"time": launcher.stamp_us(text[:200], times)}
    yield from launcher.parse_line(text, times)


def _events(text: str) -> Iterator[Fact]:
    if _OLD_MESH.search(text) or _MESH.search(text):
        yield fact(Kind.LAUNCH)
    elif match := _LOOP.search(text):
        yield fact(Kind.LOOP_START, step=max(int(match[1]) - 1, 0))
    elif match := _LOADED.search(text):
        yield fact(Kind.LOADED, step=int(match[1]))
    elif match := _RESTORED.search(text):
        yield fact(Kind.TIMER, "restore", duration_s=float(match[1]))
    elif _SAVED.search(text):
        yield fact(Kind.SAVED)
    elif match := _SAVING.search(text):
        yield fact(Kind.SAVE_START, step=int(match[1]) if match[1] else None)
    elif match := _VALIDATED.search(text):
        yield fact(Kind.EVAL_END, step=int(match[1]))
    elif _COMPLETED.search(text):
        yield fact(Kind.END, "trainer", value="COMPLETED")


def _settings(text: str) -> Iterator[Fact]:
    if match := _OLD_MESH.search(text):
        yield setting("gpus", math.prod(map(int, re.findall(r"\d+", match[1]))))
    elif (match := _MESH.search(text)) and len(degrees := _DEGREE.findall(match[1])) == 5:
        yield setting("gpus", math.prod(map(int, degrees)))
    elif match := _BUILDING.search(text):
        for name, value in dict(_ARGUMENT.findall(match[1])).items():
            yield setting(f"torchtitan.{name}", value)
    elif match := _MODEL.search(text):
        yield setting("torchtitan.model", match[1])
        yield setting("parameters", match[2].replace(",", ""))
    elif match := _PEAK.search(text):
        yield setting("printed_peak_tflops", f"{float(match[1]) / 1e12:g}")
    elif match := _RECOMPUTE.search(text):
        yield setting("recompute", match[1].lower())
    gives_sizes = "Trainer is initialized with" in text or "Training starts at step" in text
    for name, pattern in (_SIZES if gives_sizes else _SETTINGS).items():
        if match := pattern.search(text):
            yield setting(name, match[1])
    yield from (setting(*switch) for words, switch in _SWITCHES.items() if words in text)


FORMAT = log_format(
    "torchtitan",
    parse_line,
    step_line=_STEP.pattern,
    opening_line=r"Building (?:\d-D )?device mesh with ",
    example="'step: 10  loss: 7.1  memory: …  tps: 5,800'",
)
