"""A model's shape from a Hugging Face `config.json`."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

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

Config = Mapping[str, Any]

# A config does not state whether its MLP is gated: the architecture's code decides.
_GATED = (
    *("llama", "llama4_text", "mistral", "ministral", "mixtral", "gemma", "gemma2", "gemma3_text"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "phi3", "phimoe", "gpt_oss", "smollm3"),
    *("olmo", "olmo2", "olmo3", "olmoe", "granite", "granitemoe", "granitemoeshared", "stablelm"),
    *("deepseek_v2", "deepseek_v3", "kimi_k2", "minicpm3", "glm", "glm4", "glm4_moe"),
    *("glm4_moe_lite", "cohere", "cohere2", "exaone4", "seed_oss", "ernie4_5", "minimax_m2"),
    *("bitnet", "dots1", "flex_olmo", "helium", "hunyuan_v1_dense", "ministral3", "solar_open"),
    *("vaultgemma", "youtu"),
)
_PLAIN = (
    *("gpt2", "gpt_neox", "gptj", "gpt_bigcode", "opt", "bloom", "falcon", "mpt", "starcoder2"),
    *("phi", "nemotron", "apertus", "arcee", "codegen", "persimmon"),
)
ARCHITECTURES = (*_GATED, *_PLAIN)
_ALWAYS_LATENT = ("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite", "youtu")
# Language models of multimodal ones, which differ only in how they encode positions.
_SAME_AS = {
    "qwen2_vl_text": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}

# What an architecture takes for a key that its config leaves out. Gemma 3's leave out many.
_DEFAULTS: dict[str, Config] = {
    "gemma": {"head_dim": 256},
    **{
        name: {"head_dim": 256, "sliding_window": 4096, "sliding_window_pattern": 2}
        for name in ("gemma2", "vaultgemma")
    },
    "dots1": {"max_window_layers": 62},
    "gemma3_text": {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 262208,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    },
    "gpt_oss": {"head_dim": 64, "sliding_window": 128, "sliding_window_pattern": 2},
    "llama4_text": {"head_dim": 128, "attention_chunk_size": 8192, "no_rope_layer_interval": 4},
    "qwen2": {"use_sliding_window": False, "max_window_layers": 28},
    "qwen3": {"use_sliding_window": False, "max_window_layers": 28, "head_dim": 128},
    **{name: {"use_sliding_window": False} for name in ("qwen2_moe", "qwen3_moe", "smollm3")},
    **{name: {"sliding_window_pattern": 4} for name in ("cohere2", "olmo3", "exaone4")},
    **{name: {"head_dim": 128} for name in ("glm", "glm4", "seed_oss", "ernie4_5", "minimax_m2")},
    **{name: {"head_dim": 128} for name in ("helium", "ministral3", "solar_open")},
    **{name: {"multi_query": True} for name in ("gpt_bigcode", "falcon")},
}
_UNCOUNTED_KEYS = {
    "is_encoder_decoder": "an encoder and a decoder",
    "add_cross_attention": "cross-attention",
    "cross_attention_layers": "cross-attention",
    "use_cla": "keys shared between layers",
    "index_topk": "sparse attention",
    "block_configs": "layers of differing shapes",
    "hybrid_override_pattern": "hybrid layers",
}
_WINDOW_SIZES = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


def from_hugging_face(config_json: str) -> Model:
    try:
        config = json.loads(config_json)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"the model's config is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise ModelError("the model's config is not a JSON object")
    if not isinstance(text := config.get("text_config"), dict):
        return _model(config)
    if config.get("is_encoder_decoder"):
        raise _uncounted(str(config.get("model_type")), "an encoder and a decoder")
    note = "Only the language model is counted; any work on images or sound is left out."
    return replace(_model({"model_type": f"{config.get('model_type')}_text"} | text), notes=(note,))


def _uncounted(architecture: str, feature: str) -> ArchitectureError:
    return ArchitectureError(f"this {architecture!r} has {feature}, whose FLOPs are not counted")


def _model(stated: Config) -> Model:
    if stated.get("model_type") is None:
        raise ModelError("the model's config has no model_type")
    architecture = _SAME_AS.get(str(stated["model_type"]), str(stated["model_type"]))
    if architecture not in ARCHITECTURES:
        raise ArchitectureError(f"the FLOPs of the architecture {architecture!r:.80} are not known")
    config = {**_DEFAULTS.get(architecture, {}), **stated, "model_type": architecture}
    hidden = size(config, "hidden_size", "n_embd", "n_embed", "d_model")
    if feature := _uncounted_feature(config, hidden):
        raise _uncounted(architecture, feature)
    layers = layer_count(config, "num_hidden_layers", "n_layer", "n_layers")
    heads = size(config, "num_attention_heads", "n_head", "n_heads")
    latent = _latent(config)
    experts = _experts(config, layers)
    return Model(
        name=str(config.get("_name_or_path") or stated["model_type"])[:200],
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=heads if latent else _kv_heads(config, heads),
        head_dim=latent.qk_dim if latent else size(config, "head_dim", default=hidden // heads),
        mlp_width=_mlp_width(
            config, hidden, has_dense_layers=not experts or experts.layers != layers
        ),
        gated_mlp=architecture in _GATED,
        vocab=size(config, "vocab_size"),
        experts=experts,
        latent=latent,
        window=_window(config, layers),
        mtp_modules=optional_size(config, "num_nextn_predict_layers"),
    )


def _uncounted_feature(config: Config, hidden: int) -> str | None:
    if size(config, "word_embed_proj_dim", default=hidden) != hidden:
        return "a projected embedding"
    for section, key, usual in (
        ("attn_config", "attn_type", "multihead_attention"),
        ("ffn_config", "ffn_type", "mptmlp"),
    ):
        if isinstance(part := config.get(section), dict) and part.get(key, usual) != usual:
            return f"the {key} {part[key]!r:.40}"
    return next((feature for key, feature in _UNCOUNTED_KEYS.items() if config.get(key)), None)


def _mlp_width(config: Config, hidden: int, *, has_dense_layers: bool) -> int:
    names = ["intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"]
    if config["model_type"] == "llama4_text":
        names.insert(0, "intermediate_size_mlp")
    usual_width = size(config, "expansion_ratio", default=4) * hidden
    if not has_dense_layers:
        return size(config, *names, default=0)
    # A gated MLP has no usual width, so its config must state one.
    return size(config, *names, default=None if config["model_type"] in _GATED else usual_width)


def _kv_heads(config: Config, heads: int) -> int:
    if config.get("new_decoder_architecture"):
        return size(config, "num_kv_heads", default=heads)
    if config.get("multi_query"):
        return 1
    return size(config, "num_key_value_heads", default=heads)


def _latent(config: Config) -> Latent | None:
    if config["model_type"] not in _ALWAYS_LATENT and not config.get("kv_lora_rank"):
        return None
    return Latent(
        q_rank=optional_size(config, "q_lora_rank"),
        kv_rank=size(config, "kv_lora_rank"),
        nope_dim=size(config, "qk_nope_head_dim"),
        rope_dim=size(config, "qk_rope_head_dim"),
        v_dim=size(config, "v_head_dim"),
    )


def _listed(config: Config, name: str, layers: int | None = None) -> list[Any] | None:
    """A list, which must have an item for each of `layers` if that is given."""
    if (items := config.get(name)) is None:
        return None
    if not isinstance(items, list):
        raise ModelError(f"the model's {name} is not a list")
    if layers and len(items) < layers:
        raise ModelError(f"the model's {name} lists {len(items)} of its {layers} layers")
    return items[:layers]


def _experts(config: Config, layers: int) -> Experts | None:
    architecture = config["model_type"]
    count = optional_size(config, "num_local_experts", "num_experts", "n_routed_experts")
    if not count:
        if config.get("num_experts_per_tok") or "moe" in architecture or architecture == "mixtral":
            raise ModelError("the model's number of experts is not stated")
        return None
    width = size(config, "moe_intermediate_size", "intermediate_size")
    shared = optional_size(config, "n_shared_experts", "num_shared_experts")
    shared_width = size(
        config,
        *("shared_expert_intermediate_size", "shared_intermediate_size"),
        default=width if architecture == "llama4_text" else shared * width,
        least=0,
    )
    active = size(config, "num_experts_per_tok", "experts_per_token")
    return Experts(_expert_layers(config, layers), count, active, width, shared_width)


def _expert_layers(config: Config, layers: int) -> int:
    if kinds := _listed(config, "mlp_layer_types", layers):
        return layers - kinds.count("dense")
    if (listed := _listed(config, "moe_layers")) is not None:
        return sum(layer in listed for layer in range(layers))
    dense = _listed(config, "mlp_only_layers") or []
    lite = config["model_type"] == "glm4_moe_lite"
    first = size(config, "first_k_dense_replace", default=int(lite), least=0)
    # DeepSeek's stride counts layers from 0; Qwen's and Llama 4's count from 1.
    from_0 = size(config, "moe_layer_freq", default=1)
    from_1 = size(config, "decoder_sparse_step", "interleave_moe_layer_step", default=1)
    return sum(
        layer not in dense and layer % from_0 == 0 and (layer + 1) % from_1 == 0
        for layer in range(first, layers)
    )


def _window(config: Config, layers: int) -> Window | None:
    if listed := _listed(config, "layer_types", layers):
        kinds = [str(kind) for kind in listed if kind not in ("full_attention", "attention")]
        if not kinds:
            return None
        if len(set(kinds)) > 1 or kinds[0] not in _WINDOW_SIZES:
            raise _uncounted(config["model_type"], f"{' and '.join(sorted(set(kinds))):.80} layers")
        keys = optional_size(config, _WINDOW_SIZES[kinds[0]])
        return Window(len(kinds), keys, kinds[0] == "chunked_attention") if keys else None
    if keys := optional_size(config, "attention_chunk_size"):
        with_rope = _listed(config, "no_rope_layers")
        full = layers // size(config, "no_rope_layer_interval", default=4)
        return Window(
            sum(map(bool, with_rope[:layers])) if with_rope else layers - full, keys, True
        )
    keys = optional_size(config, "sliding_window") if config.get("use_sliding_window", True) else 0
    sliding = keys and _sliding_layers(config, layers)
    return Window(sliding, keys) if sliding else None


def _sliding_layers(config: Config, layers: int) -> int:
    architecture = config["model_type"]
    if architecture in ("qwen2", "qwen3", "dots1"):
        return max(layers - optional_size(config, "max_window_layers"), 0)
    if architecture in ("qwen2_moe", "smollm3"):
        # Which of their layers slide has changed between versions of transformers.
        raise ModelError("the model's config turns a window on, but has no layer_types")
    full_every = optional_size(config, "_sliding_window_pattern", "sliding_window_pattern")
    return layers - layers // full_every if full_every else layers
