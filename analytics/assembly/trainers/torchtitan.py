"""torchtitan: its model's shape, from the arguments that it prints."""

import math
from collections.abc import Sequence

from flopledger.analytics.assembly import step_lines
from flopledger.analytics.assembly.log_facts import Fact
from flopledger.analytics.assembly.model import Attempt
from flopledger.analytics.assembly.trainers.settings import config_text, sizes, take
from flopledger.core.models import find_preset

_DIALECT = step_lines.Dialect("torchtitan", saves_end_silently=True, marks_loop_start=True)
_COMMON = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "vocab_size": "vocab_size",
}
_EXPERTS = {
    "moe_inter_dim": "moe_intermediate_size",
    "num_experts": "num_experts",
    "top_k": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
}
_DEEPSEEK = {
    "inter_dim": "intermediate_size",
    "n_dense_layers": "first_k_dense_replace",
    "n_routed_experts": "n_routed_experts",
    "n_activated_experts": "num_experts_per_tok",
    **{name: name for name in ("q_lora_rank", "kv_lora_rank", "n_shared_experts")},
    **{name: name for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")},
}
_GPT_OSS = {"sliding_window_size": "sliding_window"}
_LLAMAS = ("llama2", "llama3")


def attempts(facts: Sequence[Fact]) -> list[Attempt]:
    found = step_lines.attempts(facts, _DIALECT)
    for attempt in found:
        stated = take(attempt, "torchtitan")
        if "model" in stated:
            attempt.settings |= _model(stated)
        if stated.get("mixed_precision") == "False":
            attempt.notes.append(
                "torchtitan turned mixed precision off, so unless its weights are BF16 the job "
                "ran in FP32, far below the peak that its MFU is measured against."
            )
    return found


def _model(stated: dict[str, str]) -> dict[str, str]:
    """The shape matters beside the name, because `8B` can have another vocabulary."""
    family, _, flavour = stated["model"].partition(" ")
    has_experts = stated.get("moe_enabled") == "True" or "-A" in flavour or "moe" in flavour
    model_type = "llama" if family in _LLAMAS else family
    if family == "qwen3" and has_experts:
        model_type = "qwen3_moe"
    shape = sizes(stated, _COMMON)
    if model_type == "llama" and "hidden_size" in shape:
        shape |= _llama_mlp(stated, shape["hidden_size"])
    elif model_type in ("qwen3", "qwen3_moe"):
        shape |= sizes(stated, {"hidden_dim": "intermediate_size"})
        shape |= sizes(stated, _EXPERTS) if has_experts else {}
    elif model_type in ("deepseek_v3", "gpt_oss"):
        shape |= sizes(stated, _EXPERTS | _DEEPSEEK | _GPT_OSS)
    else:
        shape = {}
    if "hidden_size" in shape:
        return {"model": stated["model"], "model_config": config_text(model_type, shape)}
    if model_type in ("llama", "qwen3") or find_preset(stated["model"]):
        return {"model": stated["model"]}
    # The name of its kind keeps it from being counted as dense from its parameters.
    return {"model": stated["model"], "model_config": config_text(model_type, {})}


def _llama_mlp(stated: dict[str, str], hidden: int) -> dict[str, int]:
    """Llama's rule: two thirds of four times the hidden size, scaled, then rounded up."""
    multiple = step_lines.whole(stated, "multiple_of")
    scale = stated.get("ffn_dim_multiplier", "").replace("None", "1")
    if not multiple or not scale.replace(".", "", 1).isdecimal():
        return {}
    width = int(float(scale) * (8 * hidden // 3))
    return {"intermediate_size": math.ceil(width / multiple) * multiple}
