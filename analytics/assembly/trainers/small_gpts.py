"""llm.c and nanoGPT, which both train GPT-2."""

from collections.abc import Sequence

from flopledger.analytics.assembly import step_lines
from flopledger.analytics.assembly.log_facts import Fact
from flopledger.analytics.assembly.model import Attempt
from flopledger.analytics.assembly.step_lines import Dialect, Timer, whole
from flopledger.analytics.assembly.trainers.settings import complete_at, config_text, sizes, take

_LLMC_NAMES = {
    "layers": "n_layer",
    "heads": "n_head",
    "channels": "n_embd",
    "vocab": "vocab_size",
    "padded_vocab": "vocab_size",
}
_NANOGPT_DEFAULTS = {"n_layer": 12, "n_head": 12, "n_embd": 768, "vocab_size": 50304}
_NANOGPT_BLOCK_SIZE = 1024
_NANOGPT_PEAK_TFLOPS = "312"  # an A100's, whatever the GPU


def llmc_attempts(facts: Sequence[Fact]) -> list[Attempt]:
    found = step_lines.attempts(facts, Dialect("llmc", Timer.STEP_ALONE, saves_end_silently=True))
    for attempt in found:
        stated, settings = take(attempt, "llmc"), attempt.settings
        if "device" in stated:
            settings["gpu_model"] = stated["device"]
        if "precision" in stated:
            settings["precision"] = stated["precision"].lower()
        shape, seq_len = sizes(stated, _LLMC_NAMES), whole(settings, "seq_len")
        # A fork that trains another architecture prints the same rows.
        if _is_gpt2(shape, whole(settings, "parameters"), seq_len or 0):
            settings["model_config"] = config_text("gpt2", shape)
        _add_batch(settings)
    return found


def nanogpt_attempts(facts: Sequence[Fact]) -> list[Attempt]:
    found = step_lines.attempts(facts, Dialect("nanogpt", Timer.LAST_LAP, saves_end_silently=True))
    for attempt in found:
        stated, settings = take(attempt, "nanogpt"), attempt.settings
        shape = _NANOGPT_DEFAULTS | sizes(stated, {name: name for name in _NANOGPT_DEFAULTS})
        # It prints only what differs from its defaults, which a fork may have edited.
        if _is_gpt2(shape, whole(stated, "parameters"), 0):
            settings["model_config"] = config_text("gpt2", shape)
            settings["seq_len"] = str(_NANOGPT_BLOCK_SIZE)
        common = {"parameters": "parameters", "block_size": "seq_len", "dtype": "precision"}
        settings |= {new: stated[old] for old, new in common.items() if old in stated}
        if "printed_mfu" in settings:
            settings["printed_peak_tflops"] = _NANOGPT_PEAK_TFLOPS
        _add_batch(settings)
        if last_iteration := whole(stated, "max_iters"):
            complete_at(attempt, last_iteration + 1)
    return found


def _is_gpt2(shape: dict[str, int], parameters: int | None, positions: int) -> bool:
    """Whether the printed count of parameters bears the shape out."""
    if not parameters or shape.keys() != _NANOGPT_DEFAULTS.keys():
        return False
    hidden = shape["n_embd"]
    weights = 12 * shape["n_layer"] * hidden**2 + (shape["vocab_size"] + positions) * hidden
    return abs(weights - parameters) <= 0.02 * parameters


def _add_batch(settings: dict[str, str]) -> None:
    tokens, seq_len = whole(settings, "tokens_per_step"), whole(settings, "seq_len")
    if tokens and seq_len and tokens % seq_len == 0:
        settings["global_batch"] = str(tokens // seq_len)
