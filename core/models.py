"""Shapes of dense transformers, from presets, Hugging Face configs and Megatron's arguments."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from flopledger.core.errors import ArchitectureError, ModelError


@dataclass(frozen=True)
class Model:
    name: str = field(compare=False)
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    gated_mlp: bool
    vocab: int


PRESETS = (
    Model("llama-3.1-8b", 32, 4096, 32, 8, 128, 14336, True, 128256),
    Model("llama-3.1-70b", 80, 8192, 64, 8, 128, 28672, True, 128256),
    Model("llama-3.1-405b", 126, 16384, 128, 8, 128, 53248, True, 128256),
)

# Whether each known dense architecture gates its MLP, which a config does not state.
_GATED_MLP = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma", "phi3", "olmo", "olmo2"), True),
    **dict.fromkeys(("gpt2", "gpt_neox", "gptj"), False),
}


def find_preset(name: str) -> Model | None:
    """`llama31_8b`, `Llama-3.1-8B` and `meta-llama/Meta-Llama-3.1-8B` are one name."""

    def letters(text: str) -> str:
        return re.sub(r"[^a-z0-9]", "", text.lower().rpartition("/")[2]).removeprefix("meta")

    return next((model for model in PRESETS if letters(model.name) == letters(name)), None)


def from_hugging_face(config_json: str) -> Model:
    try:
        config = json.loads(config_json)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"the model's config is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise ModelError("the model's config is not a JSON object")
    architecture = str(config.get("model_type"))
    if architecture not in _GATED_MLP:
        raise ArchitectureError(
            f"the architecture {architecture!r} is not a known dense transformer"
        )
    if config.get("sliding_window") and config.get("use_sliding_window", True):
        raise ArchitectureError(
            f"this {architecture} uses sliding-window attention, which is not counted"
        )
    hidden = _size(config, "hidden_size", "n_embd")
    heads = _size(config, "num_attention_heads", "n_head")
    gated = _GATED_MLP[architecture]
    return Model(
        name=architecture,
        layers=_size(config, "num_hidden_layers", "n_layer"),
        hidden=hidden,
        heads=heads,
        kv_heads=_size(config, "num_key_value_heads", default=heads),
        head_dim=_size(config, "head_dim", default=hidden // heads),
        mlp_width=_size(
            config, "intermediate_size", "n_inner", default=None if gated else 4 * hidden
        ),
        gated_mlp=gated,
        vocab=_size(config, "vocab_size"),
    )


# Arguments that, when set, make the dense count wrong.
_MEGATRON_NOT_DENSE = {
    "num_experts": "a mixture of experts",
    "multi_latent_attention": "multi-latent attention",
    "mtp_num_layers": "multi-token prediction",
    "window_size": "sliding-window attention",
    "is_hybrid_model": "hybrid layers",
    "hybrid_override_pattern": "hybrid layers",
    "hybrid_layer_pattern": "hybrid layers",
    "experimental_attention_variant": "an experimental attention variant",
    "attention_output_gate": "gated attention",
    "decoder_num_layers": "an encoder and a decoder",
    "decoder_seq_length": "an encoder and a decoder",
}
_MEGATRON_GATES = ("swiglu", "quick_geglu", "geglu", "glu_activation")
MEGATRON_MODEL_ARGUMENTS = frozenset(
    (
        *_MEGATRON_NOT_DENSE,
        *_MEGATRON_GATES,
        *("num_layers", "encoder_num_layers", "hidden_size", "ffn_hidden_size", "kv_channels"),
        *("num_attention_heads", "group_query_attention", "num_query_groups"),
        *("num_key_value_heads", "padded_vocab_size", "vocab_size"),
    )
)


def is_set(argument: str | None) -> bool:
    """Whether a printed Python value turns its feature on."""
    return argument not in (None, "", "None", "False", "0")


def from_megatron(arguments: Mapping[str, str]) -> Model:
    for name, feature in _MEGATRON_NOT_DENSE.items():
        one_expert = name == "num_experts" and arguments.get(name) in ("1", "[1]")
        if is_set(arguments.get(name)) and not one_expert:
            raise ArchitectureError(
                f"the model uses {feature}, and only dense transformers are counted"
            )
    for switch in ("swiglu", "group_query_attention"):
        # Versions that print query groups print these too, so the line was lost.
        if "num_query_groups" in arguments and switch not in arguments:
            raise ModelError(f"the model's {switch} is not stated")
    hidden = _size(arguments, "hidden_size")
    heads = _size(arguments, "num_attention_heads")
    # Megatron prints a number of query groups even when it does not use them.
    grouped = is_set(arguments.get("group_query_attention"))
    kv_name = "num_query_groups" if grouped else "num_key_value_heads"
    gated = any(is_set(arguments.get(name)) for name in _MEGATRON_GATES)
    return Model(
        name="the log's arguments",
        layers=_size(arguments, "num_layers", "encoder_num_layers"),
        hidden=hidden,
        heads=heads,
        kv_heads=_size(arguments, kv_name, default=None if grouped else heads),
        head_dim=_size(arguments, "kv_channels", default=hidden // heads),
        mlp_width=_size(arguments, "ffn_hidden_size", default=None if gated else 4 * hidden),
        gated_mlp=gated,
        vocab=_size(arguments, "padded_vocab_size", "vocab_size"),
    )


def _size(values: Mapping[str, Any], *names: str, default: int | None = None) -> int:
    for name in names:
        value = values.get(name)
        if value in (None, "None"):
            continue
        if not re.fullmatch(r"[1-9][0-9]{0,9}", str(value)):
            raise ModelError(f"the model's {name} is {value!r}, not a positive whole number")
        return int(value)
    if default is None:
        raise ModelError(f"the model's {names[0]} is not stated")
    return default
