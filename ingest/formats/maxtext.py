"""MaxText's log. It counts steps from 0, and its lines have a date with no year."""

import re
from collections.abc import Iterator
from contextlib import suppress

from flopledger.core.errors import InputError
from flopledger.core.facts import ANY_YEAR, Kind
from flopledger.ingest.parsing import launcher
from flopledger.ingest.parsing.logs import COUNT, fact, figure, log_format, setting
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.parsing.values import amount, real
from flopledger.ingest.reading import Fact

_STEP = re.compile(rf"completed step: {COUNT}, seconds: ([\d.]+),")
_FIELD = re.compile(r" ([\w/]{1,40}): ([^\s,]+)")
_YEARLESS = re.compile(r"\b[IWEF](\d\d)(\d\d) (\d\d:\d\d:\d\d\.\d{6}) ")
_PARAMETER = re.compile(r"Config param (\w+): (.{0,200})")
_NAMES = frozenset(
    (
        *("model_name", "decoder_block", "emb_dim", "mlp_dim", "num_decoder_layers", "vocab_size"),
        *("num_query_heads", "num_kv_heads", "head_dim", "mlp_activations", "attention_type"),
        *("num_experts", "num_experts_per_tok", "moe_mlp_dim", "shared_experts", "mtp_num_layers"),
        *("first_num_dense_layers", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim"),
        *("qk_rope_head_dim", "v_head_dim", "sliding_window_size", "max_target_length", "steps"),
        *("global_batch_size_to_train_on", "dtype", "quantization", "remat_policy"),
    )
)
_LORA = re.compile(rf"'enable_lora': True, 'lora_rank': {COUNT}")
_SETTINGS = {
    "gpus": re.compile(rf"Num_devices: {COUNT}, shape"),
    "gpu_model": re.compile(
        r"StreamExecutor (?:device \(0\)|\[0\]): ([^,]{1,80}), (?:Compute|AMD)"
    ),
}
_TPU = re.compile(r"TFRT (TPU v\d(?: lite)?)\s*$")
_PARAMETERS = re.compile(r"number parameters: (\d{1,5}\.\d+) billion")
_EVENTS = {
    Kind.SAVE_START: re.compile(rf"Started an asynchronous checkpoint save for step {COUNT}"),
    Kind.SAVED: re.compile(rf"[Ss]aved a checkpoint at step {COUNT}"),
    Kind.LOADED: re.compile(rf"restoring from this run's directory (?:latest )?step +{COUNT}"),
    Kind.EVAL_END: re.compile(rf"(?:eval metrics after step: |average loss after step=){COUNT}"),
}


def parse_line(text: str, times: TimeReader) -> Iterator[Fact]:
    if match := _YEARLESS.search(text, 0, 200):
        with suppress(InputError):
            time_us = times.epoch_us(f"{ANY_YEAR}-{match[1]}-{match[2]} {match[3]}")
            yield fact(Kind.YEARLESS_CLOCK, value=str(time_us))
    if match := _STEP.search(text):
        fields = dict(_FIELD.findall(text, match.end()))
        yield launcher.step(
            text[: match.start()],
            times,
            int(match[1]) + 1,
            duration_s=amount(match[2], "seconds", 1e7),
            loss=real(fields["loss"], "the loss") if "loss" in fields else None,
            tflops=figure(fields.get("TFLOP/s/device") or fields.get("TFLOP/s")),
        )
    elif match := _PARAMETER.search(text):
        if match[1] in _NAMES:
            yield setting(f"maxtext.{match[1]}", match[2].strip())
        elif lora := _LORA.search(match[2]):
            yield from (setting("lora", True), setting("lora_rank", lora[1]))
    elif "System Information: Jax Version" in text:
        yield fact(Kind.LAUNCH)
    elif match := _TPU.search(text):
        # The runtime's plain `v5` is the v5p.
        yield setting("gpu_model", "TPU v5p" if match[1] == "TPU v5" else match[1])
    elif match := _PARAMETERS.search(text):
        yield setting("parameters", round(float(match[1]) * 1e9))
    else:
        for name, pattern in _SETTINGS.items():
            if match := pattern.search(text):
                yield setting(name, match[1])
        for kind, pattern in _EVENTS.items() if "step" in text else ():
            if match := pattern.search(text):
                yield fact(kind, step=int(match[1]) + 1)
    yield from launcher.parse_line(text, times)


FORMAT = log_format(
    "maxtext",
    parse_line,
    step_line=_STEP.pattern,
    opening_line="Config param max_target_length: ",
    example="'completed step: 1, seconds: 0.642, …'",
)
