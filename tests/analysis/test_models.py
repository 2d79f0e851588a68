"""Shapes, from presets, configs and Megatron's arguments, and what they cost."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flopledger.analytics.mfu.flops import Lora, Part, Workload
from flopledger.analytics.mfu.workload import count_flops
from flopledger.analytics.settings import SIDE_CONFIG
from flopledger.core.errors import ArchitectureError, ModelError
from flopledger.core.models import (
    MEGATRON_MODEL_ARGUMENTS,
    PRESETS,
    Experts,
    Window,
    find_preset,
    from_hugging_face,
    from_megatron,
)
from flopledger.core.models.hugging_face import ARCHITECTURES
from flopledger.core.options import Options
from flopledger.simulator.formats.megatron_log import LLAMA_8B

from samples import CONFIG

LLAMA = find_preset("llama-3.1-8b")


def config(**changes):
    return from_hugging_face(json.dumps(CONFIG | changes))


def arguments(**changes):
    return {name: str(value) for name, value in (LLAMA_8B | changes).items()} | {"seq_len": "8192"}


def term(workload, part):
    return sum(one.flops for one in workload.terms() if one.part is part)


# Billions of parameters as published, and whether the embedding is a matrix of its own.
SIZES = {
    "llama-2-7b": (6.74, 1),
    "llama-2-13b": (13.02, 1),
    "llama-2-70b": (68.98, 1),
    "llama-3.1-8b": (8.03, 1),
    "llama-3.1-70b": (70.55, 1),
    "llama-3.1-405b": (405.85, 1),
    "llama-3.2-1b": (1.236, 0),
    "llama-3.2-3b": (3.21, 0),
    "deepseek-v3": (671, 1),
    "kimi-k2": (1026, 1),
    "gpt-oss-20b": (20.91, 1),
    "gpt-oss-120b": (116.83, 1),
    "qwen3-0.6b": (0.596, 0),
    "qwen3-1.7b": (1.72, 0),
    "qwen3-4b": (4.02, 0),
    "qwen3-8b": (8.19, 1),
    "qwen3-14b": (14.77, 1),
    "qwen3-32b": (32.76, 1),
    "qwen3-30b-a3b": (30.5, 1),
    "qwen3-235b-a22b": (235, 1),
    "mixtral-8x7b": (46.7, 1),
    "mixtral-8x22b": (140.6, 1),
    "gemma-2-2b": (2.61, 0),
    "gemma-2-9b": (9.24, 0),
    "gemma-2-27b": (27.23, 0),
    "gemma-3-1b": (1.0, 0),
    "gemma-3-4b": (3.88, 0),
    "gemma-3-12b": (11.77, 0),
    "gemma-3-27b": (27.0, 0),
    "gpt3-175b": (174.6, 0),
    # Without their 1,024 learned positions.
    "gpt2": (0.1237, 0),
    "gpt2-medium": (0.3538, 0),
    "gpt2-large": (0.7727, 0),
    "gpt2-xl": (1.556, 0),
}


@pytest.mark.parametrize("model", PRESETS, ids=lambda model: model.name)
def test_presets_have_their_published_parameter_counts(model):
    billions, embeddings = SIZES[model.name]
    every_expert = model.experts and replace(model.experts, active=model.experts.count)
    weights = Workload(replace(model, experts=every_expert, mtp_modules=0)).flops_per_token() / 6
    total = weights + embeddings * model.hidden * model.vocab
    assert total / 1e9 == pytest.approx(billions, rel=0.002)


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("llama3 8B", "llama-3.1-8b"),
        ("meta-llama/Meta-Llama-3.1-70B-Instruct", "llama-3.1-70b"),
        ("llama2_70b_lora", "llama-2-70b"),
        ("deepseekv3_671b", "deepseek-v3"),
        ("gpt_oss_20b", "gpt-oss-20b"),
        ("mistralai/Mixtral-8x22B-v0.1", "mixtral-8x22b"),
        ("google/gemma-3-27b-it", "gemma-3-27b"),
        ("gpt3", "gpt3-175b"),
        ("Qwen/Qwen3-30B-A3B-Instruct-2507-FP8", "qwen3-30b-a3b"),
        ("deepseek-ai/DeepSeek-V3-0324", "deepseek-v3"),
        ("qwen3_1_7b", "qwen3-1.7b"),
        ("llama_3_8b", "llama-3.1-8b"),
        ("llama-3_1-8b", "llama-3.1-8b"),
        *((name, None) for name in ("qwen3-17b", "llama-3-18b", "qwen3-6b", "deepseek-v3.2")),
        *((name, None) for name in ("llama3", "llama-3.2-11b", "Qwen3-Next-80B-A3B", "")),
    ],
)
def test_names_of_presets(name, preset):
    assert getattr(find_preset(name), "name", None) == preset


@pytest.mark.parametrize(
    ("window", "attention", "lengths", "keys"),
    [
        (None, "causal", [1000], 500),
        (Window(32, 100), "causal", [1000], 100 - 100**2 / 2000),
        (Window(16, 100), "causal", [1000], (95 + 500) / 2),
        (Window(32, 5000), "causal", [1000], 500),
        (Window(32, 100), "full", [1000], 1000),
        (Window(32, 400, is_chunked=True), "causal", [1000], 0.8 * 200 + 0.2 * 100),
        (None, "causal", [100, 300], (100**2 + 300**2) / (2 * 400)),
        (None, "full", [100, 300], (100**2 + 300**2) / 400),
        (Window(32, 200), "causal", [100, 400], (100 * 50 + 400 * 150) / 500),
    ],
)
def test_keys_that_a_token_attends_to(window, attention, lengths, keys):
    workload = Workload(replace(LLAMA, window=window), lengths, attention)
    assert term(workload, Part.SCORES) == pytest.approx(32 * 12 * 4096 * keys)


def test_deepseek_v3_with_and_without_its_mtp_module():
    def count(settings=(), **flags):
        options = Options(model="deepseek-v3", seq_len=4096, **flags)
        return count_flops(dict(settings), options).flops_per_token

    assert count() == count({"trainer": "torchtitan"}, mtp=1) == 259_992_059_904
    assert count(mtp=0) == count({"trainer": "torchtitan"}) == 249_811_304_448


def test_lora_spares_the_weights_gradients_but_not_attention():
    trained, frozen = Workload(LLAMA, [4096]), Workload(LLAMA, [4096], lora=Lora(16))
    assert term(frozen, Part.MLP) == term(trained, Part.MLP) * 2 / 3
    assert term(frozen, Part.SCORES) == term(trained, Part.SCORES)
    assert term(frozen, Part.ADAPTERS) == 6 * 32 * 16 * (2 * (4096 + 4096) + 2 * (4096 + 1024))


@pytest.mark.parametrize(
    ("stated", "flags", "lora"),
    [
        ({"model": "llama2_70b_lora"}, {}, Lora(0)),
        ({"model": "llama2_70b_lora", "lora_rank": "16"}, {}, Lora(16)),
        ({"model": "llama2_70b_lora"}, {"lora": False}, None),
        ({"model": "gpt2", "lora": "True"}, {"lora_targets": "all"}, Lora(0, on_mlp=True)),
        ({"model": "deepseek-v3", "kv_lora_rank": "512"}, {}, None),
    ],
)
def test_signs_of_lora(stated, flags, lora):
    assert count_flops(stated, Options(seq_len=8, **flags)).workload.lora == lora


def test_gemma_3_nests_its_sizes_and_leaves_out_the_defaults():
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    nested = {"model_type": "gemma3", "text_config": text | {"sliding_window": 1024}}
    model = from_hugging_face(json.dumps(nested))
    assert model == find_preset("gemma-3-4b")
    assert "language model" in model.notes[0]


def test_the_language_model_of_a_qwen_vl_is_a_qwen():
    nested = {"model_type": "qwen3_vl", "text_config": CONFIG | {"model_type": "qwen3_vl_text"}}
    assert from_hugging_face(json.dumps(nested)) == config(model_type="qwen3")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "qwen3_next"}, "'qwen3_next'"),
        ({"model_type": "qwen3_5", "text_config": {"hidden_size": 8}}, "'qwen3_5_text'"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "linear_attention"),
        ({"index_topk": 2048}, "sparse attention"),
        ({"is_encoder_decoder": True}, "encoder"),
        ({"model_type": "opt", "word_embed_proj_dim": 32}, "projected embedding"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(changes, named):
    with pytest.raises(ArchitectureError, match=named):
        config(**changes)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_size": -1}, "hidden_size is -1"),
        ({"num_attention_heads": 128}, "128 heads in a hidden size of 64"),
        ({"model_type": "mixtral"}, "number of experts"),
        ({"num_local_experts": 8}, "num_experts_per_tok is not stated"),
        ({"num_local_experts": 2, "num_experts_per_tok": 4}, "has only 2"),
        ({"model_type": "deepseek_v3"}, "kv_lora_rank is not stated"),
        ({"layer_types": ["full_attention"]}, "1 of its 2 layers"),
        ({"num_hidden_layers": 10**9}, "too many"),
        ({"model_type": None}, "no model_type"),
    ],
)
def test_a_config_with_a_gap_or_a_bad_size_names_it(changes, named):
    with pytest.raises(ModelError, match=named):
        config(**changes)


KEYS = [*CONFIG, "layer_types", "sliding_window", "num_experts", "num_experts_per_tok"]
KEYS += ["moe_layers", "mlp_only_layers", "kv_lora_rank", "text_config", "no_rope_layers"]
KEYS += ["attention_chunk_size", "attn_config", "head_dim", "sliding_window_pattern"]
VALUES = st.recursive(
    st.none() | st.integers(-1, 9) | st.floats() | st.text("1a", max_size=2), st.lists
)


@settings(deadline=None)
@given(st.sampled_from(ARCHITECTURES), st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3))
def test_any_config_gives_flops_or_a_clear_error(architecture, changes):
    try:
        model = config(**{"model_type": architecture} | changes)
    except ModelError:
        return
    assert Workload(model, (64,)).flops_per_token() > 0


DEEPSEEK_ARGUMENTS = {
    "num_layers": 61,
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "mtp_num_layers": 1,
    "ffn_hidden_size": 18432,
    "padded_vocab_size": 129280,
    "group_query_attention": False,
    "num_experts": 256,
    "moe_router_topk": 8,
    "moe_ffn_hidden_size": 2048,
    "moe_layer_freq": [0] * 3 + [1] * 58,
    "moe_shared_expert_intermediate_size": 2048,
    "multi_latent_attention": True,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_head_dim": 128,
    "qk_pos_emb_head_dim": 64,
    "v_head_dim": 128,
}
GPT_OSS_ARGUMENTS = {
    "num_layers": 24,
    "hidden_size": 2880,
    "num_attention_heads": 64,
    "kv_channels": 64,
    "ffn_hidden_size": 2880,
    "padded_vocab_size": 201088,
    "swiglu": False,
    "quick_geglu": True,
    "num_experts": 32,
    "moe_router_topk": 4,
    "moe_layer_freq": 1,
    "moe_ffn_hidden_size": None,
    "window_size": (127, 0),
    "window_attn_skip_freq": 2,
}


@pytest.mark.parametrize(
    ("preset", "stated"), [("deepseek-v3", DEEPSEEK_ARGUMENTS), ("gpt-oss-20b", GPT_OSS_ARGUMENTS)]
)
def test_megatrons_arguments_give_the_presets_shape(preset, stated):
    kept = {k: v for k, v in arguments(**stated).items() if k in MEGATRON_MODEL_ARGUMENTS}
    assert from_megatron(kept) == find_preset(preset)


@pytest.mark.parametrize(
    ("stated", "experts"),
    [
        ({"num_experts": None, "moe_router_topk": 2, "kv_lora_rank": 32}, None),
        ({"num_experts": [1], "expert_interval": 2, "topk": 1}, None),
        ({"num_experts": [8], "expert_interval": 2, "topk": 2}, Experts(16, 8, 2, 14336)),
        ({"num_experts": 8, "moe_router_topk": 1, "moe_layer_freq": 3}, Experts(11, 8, 1, 14336)),
    ],
)
def test_which_of_megatrons_layers_have_experts(stated, experts):
    assert from_megatron(arguments(**stated)) == replace(LLAMA, experts=experts)


@pytest.mark.parametrize(
    ("stated", "named"),
    [
        ({"num_experts": 8}, "moe_router_topk is not stated"),
        ({"num_experts": 8, "moe_layer_freq": "[0, 1, 1"}, "moe_layer_freq is"),
        ({"num_experts": 8, "moe_layer_freq": [0, 1]}, "2 of its 32 layers"),
        ({"moe_latent_size": 512}, "latent experts"),
    ],
)
def test_lost_or_uncounted_arguments_are_named(stated, named):
    with pytest.raises(ModelError, match=named):
        from_megatron(arguments(**stated))


MLP, SCORES = 32 * 3 * 4096 * 14336, 32 * 2 * 4096 * 4096
LAYERS = MLP + SCORES + 32 * 2 * 4096 * 128 * 40
BLOCK = {"recompute_method": "block", "recompute_num_layers": 2, "pipeline_model_parallel_size": 4}


@pytest.mark.parametrize(
    ("stated", "multiply_adds"),
    [
        ({"recompute_granularity": "full"}, LAYERS),
        ({"checkpoint_activations": True}, LAYERS),
        ({"recompute_granularity": "full", **BLOCK}, LAYERS / 4),
        ({"recompute_granularity": "selective", "recompute_modules": None}, SCORES),
        ({"recompute_granularity": "selective", "recompute_modules": ["mlp", "layernorm"]}, MLP),
    ],
)
def test_what_megatron_recomputes(stated, multiply_adds):
    count = count_flops(arguments(**stated), Options())
    assert count.hardware_flops_per_token - count.flops_per_token == 2 * multiply_adds


def test_selective_recomputation_of_unknown_extent_gives_no_hfu():
    count = count_flops({"model": "gpt2", "recompute": "selective"}, Options(seq_len=8))
    assert (count.recompute, count.hardware_flops_per_token) == ("selective", None)
    assert "no HFU" in count.notes[0]


def test_a_flag_outranks_a_printed_shape_then_a_name_then_a_file_nearby():
    def vocab(stated, **flags):
        return count_flops(stated, Options(seq_len=8, **flags)).workload.model.vocab

    nearby = {SIDE_CONFIG: json.dumps(CONFIG | {"vocab_size": 7})}
    named = nearby | {"model": "gpt2"}
    printed = named | {"model_config": json.dumps(CONFIG | {"vocab_size": 9})}
    assert [vocab(nearby), vocab(named), vocab(printed)] == [7, 50257, 9]
    assert vocab(printed, model="llama-2-7b") == 32000


def test_a_logged_total_of_parameters_serves_only_a_trainer_of_dense_models():
    stated = {"parameters": "30000000000"}
    assert count_flops(stated | {"trainer": "llm.c"}, Options()).flops_per_token == 180e9
    with pytest.raises(ModelError, match=r"--params .* 30,000,000,000"):
        count_flops(stated | {"trainer": "torchtitan"}, Options())


def test_a_later_model_replaces_flops_that_were_given_earlier():
    earlier = Options(flops_per_token=1e9, params=1e6, seq_len=8)
    assert Options(model="gpt2").over(earlier) == Options(model="gpt2", seq_len=8)
    assert Options(price=1).over(earlier).flops_per_token == 1e9
