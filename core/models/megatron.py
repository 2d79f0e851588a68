"""A model's shape from the arguments that Megatron-LM and Megatron-DeepSpeed print."""

import re
from collections.abc import Mapping

from flopledger.core.errors import ArchitectureError, ModelError
from flopledger.core.models.shape import (
    Experts,
    Latent,
    Model,
    Window,
    layer_count,
    optional_size,
    size,
)

Arguments = Mapping[str, str]

_UNCOUNTED = {
    "is_hybrid_model": "hybrid layers",
    "hybrid_override_pattern": "hybrid layers",
    "hybrid_layer_pattern": "hybrid layers",
    "heterogeneous_layers_config_path": "layers of differing shapes",
    "experimental_attention_variant": "an experimental attention variant",
    "attention_output_gate": "gated attention",
    "moe_latent_size": "latent experts",
    "retro_add_retriever": "a retriever",
    "decoder_num_layers": "an encoder and a decoder",
    "decoder_seq_length": "an encoder and a decoder",
}
_GATES = ("swiglu", "quick_geglu", "geglu", "glu_activation", "gated_linear_unit")
_EXPERT_COUNTS = ("num_experts", "num_moe_experts", "num_experts_switch")

MEGATRON_IDENTITY_ARGUMENTS = frozenset(
    (
        *_UNCOUNTED,
        *_GATES,
        *_EXPERT_COUNTS,
        *("num_layers", "encoder_num_layers", "hidden_size", "ffn_hidden_size", "kv_channels"),
        *("num_attention_heads", "group_query_attention", "num_query_groups"),
        *("num_key_value_heads", "padded_vocab_size", "vocab_size"),
        *("multi_latent_attention", "mtp_num_layers", "window_size"),
        *("moe_ffn_hidden_size", "moe_shared_expert_intermediate_size"),
    )
)
"""Those that tell one model from another. The rest have unused defaults, or change on a resume."""

MEGATRON_MODEL_ARGUMENTS = MEGATRON_IDENTITY_ARGUMENTS | {
    *("moe_router_topk", "moe_layer_freq", "topk", "expert_interval", "mlp_type"),
    *("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"),
    *("window_attn_skip_freq", "reset_attention_mask"),
    *("checkpoint_activations", "moe_layer_recompute"),
    *("recompute_granularity", "recompute_method", "recompute_num_layers", "recompute_modules"),
    *("pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size"),
}
"""All that the count of FLOPs reads."""


def is_set(argument: str | None) -> bool:
    """Whether a printed Python value turns its feature on."""
    return argument not in (None, "", "None", "False", "0")


def from_megatron(arguments: Arguments) -> Model:
    for name, feature in _UNCOUNTED.items():
        if is_set(arguments.get(name)):
            raise ArchitectureError(
                f"the model has {feature} ({name}), whose FLOPs are not counted"
            )
    for switch in ("swiglu", "group_query_attention"):
        # Versions that print query groups print these too, so the line was lost.
        if "num_query_groups" in arguments and switch not in arguments:
            raise ModelError(f"the model's {switch} is not stated")
    layers = layer_count(arguments, "num_layers", "encoder_num_layers")
    hidden = size(arguments, "hidden_size")
    heads = size(arguments, "num_attention_heads")
    # Megatron prints a number of query groups even when it does not use them.
    grouped = is_set(arguments.get("group_query_attention"))
    kv_name = "num_query_groups" if grouped else "num_key_value_heads"
    gated = any(is_set(arguments.get(name)) for name in _GATES)
    mlp_width = size(arguments, "ffn_hidden_size", default=None if gated else 4 * hidden)
    latent = _latent(arguments) if is_set(arguments.get("multi_latent_attention")) else None
    head_dim = latent.qk_dim if latent else size(arguments, "kv_channels", default=hidden // heads)
    return Model(
        name="the log's arguments",
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=size(arguments, kv_name, default=None if grouped else heads),
        head_dim=head_dim,
        mlp_width=mlp_width,
        gated_mlp=gated,
        vocab=size(arguments, "padded_vocab_size", "vocab_size"),
        experts=_experts(arguments, layers, mlp_width),
        latent=latent,
        window=_window(arguments, layers),
        mtp_modules=optional_size(arguments, "mtp_num_layers"),
    )


def _latent(arguments: Arguments) -> Latent:
    return Latent(
        q_rank=optional_size(arguments, "q_lora_rank"),
        kv_rank=size(arguments, "kv_lora_rank"),
        nope_dim=size(arguments, "qk_head_dim"),
        rope_dim=size(arguments, "qk_pos_emb_head_dim"),
        v_dim=size(arguments, "v_head_dim"),
    )


def _numbers(arguments: Arguments, name: str) -> list[int]:
    """A printed number, list or tuple."""
    text = arguments[name]
    if not re.fullmatch(r"-?\d{1,10}|[\[(]-?\d{1,10}(, ?-?\d{1,10})*[\])]", text):
        raise ModelError(f"the model's {name} is {text!r:.40}, not a number or a list of them")
    return [int(number) for number in re.findall(r"-?\d+", text)]


def _marked_layers(arguments: Arguments, name: str, layers: int) -> int | None:
    """How many layers a list of 0s and 1s marks; None when the argument is not a list."""
    if not arguments.get(name, "").startswith(("[", "(")):
        return None
    marks = _numbers(arguments, name)
    if len(marks) != layers:
        raise ModelError(f"the model's {name} lists {len(marks)} of its {layers} layers")
    return sum(map(bool, marks))


def _experts(arguments: Arguments, layers: int, mlp_width: int) -> Experts | None:
    stated = [name for name in _EXPERT_COUNTS if is_set(arguments.get(name))]
    counts = [count for name in stated for count in _numbers(arguments, name)]
    if max(counts, default=0) <= 1:
        return None
    if "num_experts_switch" in stated:
        return Experts(layers, max(counts), 1, mlp_width)
    if arguments[stated[0]].startswith("["):
        # Megatron-DeepSpeed: one count for all its expert layers, or one for each.
        sparse = layers // size(arguments, "expert_interval")
        sparse = sparse if len(counts) == 1 else min(sparse, sum(count > 1 for count in counts))
        residual = mlp_width if arguments.get("mlp_type") == "residual" else 0
        return Experts(sparse, max(counts), size(arguments, "topk"), mlp_width, residual)
    marked = _marked_layers(arguments, "moe_layer_freq", layers)
    if marked is None:
        marked = len(range(0, layers, size(arguments, "moe_layer_freq", default=1)))
    return Experts(
        layers=marked,
        count=max(counts),
        active=size(arguments, "moe_router_topk"),
        width=size(arguments, "moe_ffn_hidden_size", default=mlp_width),
        shared_width=optional_size(arguments, "moe_shared_expert_intermediate_size"),
    )


def _window(arguments: Arguments, layers: int) -> Window | None:
    if not is_set(arguments.get("window_size")):
        return None
    # The keys to the left, where -1 is no limit. The token's own key comes on top.
    if (left := _numbers(arguments, "window_size")[0]) < 0:
        return None
    sliding = _marked_layers(arguments, "window_attn_skip_freq", layers)
    if sliding is None:
        full_every = optional_size(arguments, "window_attn_skip_freq")
        sliding = layers - layers // full_every if full_every else layers
    return Window(sliding, left + 1)
