"""Our count against PyTorch's FlopCounterMode, on transformers' own models with random weights."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from flopledger.analytics.mfu.flops import FULL_RECOMPUTE, Lora, Part, Workload
from flopledger.core.models import from_hugging_face
from flopledger.core.models.hugging_face import ARCHITECTURES

pytestmark = pytest.mark.system

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
PYTHON = CACHE / "flopledger-ci" / "torch" / "bin" / "python"
SEQ_LEN = 128

TOKENS = {"vocab_size": 500, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MHA = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
DENSE = MHA | {"intermediate_size": 352}
GQA = DENSE | {"num_key_value_heads": 2}
WIDE = GQA | {"head_dim": 48}
GPT = {"n_embd": 128, "n_layer": 4, "n_head": 4}
WINDOW = {"sliding_window": 40}
MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
ROUTED |= {"n_shared_experts": 2, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
MLA = DENSE | {"num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 32, "v_head_dim": 24}
MLA |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16}

SHAPES = {
    **dict.fromkeys(("olmo", "olmo2", "granite", "stablelm", "cohere", "bitnet", "phi"), GQA),
    **dict.fromkeys(("gemma", "qwen3", "glm", "glm4", "seed_oss", "ernie4_5"), GQA),
    **dict.fromkeys(("apertus", "arcee", "smollm3"), GQA),
    **dict.fromkeys(("llama", "nemotron"), WIDE),
    **dict.fromkeys(("mistral", "phi3", "starcoder2", "gemma2"), GQA | WINDOW),
    **dict.fromkeys(("olmo3", "cohere2", "exaone4"), GQA | WINDOW),
    **dict.fromkeys(("mixtral", "granitemoe", "minimax_m2", "phimoe"), GQA | MIXTRAL),
    **dict.fromkeys(("gpt2", "gpt_bigcode"), GPT),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), MLA | ROUTED),
    "deepseek_v2": MLA | ROUTED | {"q_lora_rank": None},
    **dict.fromkeys(("minicpm3", "youtu"), MLA),
    **dict.fromkeys(("hunyuan_v1_dense", "ministral3"), WIDE),
    "helium": GQA | {"head_dim": 32},
    "vaultgemma": WIDE | WINDOW,
    "dots1": GQA | ROUTED,
    "solar_open": WIDE | ROUTED | {"first_k_dense_replace": 0},
    "persimmon": DENSE,
    "ministral": WIDE | WINDOW,
    "qwen2": GQA | WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "gemma3_text": WIDE | WINDOW | {"num_hidden_layers": 7},
    "gpt_oss": WIDE | WINDOW | MIXTRAL,
    "granitemoeshared": GQA | MIXTRAL | {"shared_intermediate_size": 200},
    **dict.fromkeys(("olmoe", "flex_olmo"), GQA | {"num_experts": 4, "num_experts_per_tok": 2}),
    "qwen2_moe": GQA
    | QWEN_MOE
    | {"shared_expert_intermediate_size": 200, "decoder_sparse_step": 2},
    "qwen3_moe": WIDE | QWEN_MOE | {"mlp_only_layers": [0]},
    "glm4_moe": WIDE | ROUTED,
    # transformers runs every expert of a Llama 4 on every token, so all are made active.
    "llama4_text": WIDE
    | {"num_local_experts": 2, "num_experts_per_tok": 2, "interleave_moe_layer_step": 2}
    | {"intermediate_size_mlp": 600, "attention_chunk_size": 48},
    "gpt_neox": DENSE,
    **dict.fromkeys(("gptj", "codegen"), GPT | {"rotary_dim": 16}),
    "opt": MHA | {"ffn_dim": 352},
    "bloom": {"hidden_size": 128, "n_layer": 4, "n_head": 4},
    "falcon": MHA,
    "mpt": {"d_model": 128, "n_layers": 4, "n_heads": 4},
}
CASES = {
    name: {"config": {"model_type": name, **TOKENS, **shape}, "seq_len": SEQ_LEN}
    for name, shape in SHAPES.items()
}
VARIANTS = {
    "recompute": CASES["llama"] | {"recompute": True},
    "recompute_moe": CASES["deepseek_v3"] | {"recompute": True},
    "lora": CASES["llama"] | {"lora_rank": 32, "lora_blocks": ["self_attn"]},
    "lora_all": CASES["llama"] | {"lora_rank": 32, "lora_blocks": ["self_attn", "mlp"]},
}


@pytest.fixture(scope="module")
def measured():
    if not PYTHON.exists():
        reason = f"PyTorch is not at {PYTHON}; .ci/install-torch puts it there"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
    done = subprocess.run(
        [PYTHON, Path(__file__).with_name("count_with_torch.py")],
        input=json.dumps(CASES | VARIANTS),
        capture_output=True,
        text=True,
        timeout=600,
        env=environment | {"HF_HUB_OFFLINE": "1"},
    )
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout.splitlines()[-1])

    def result(name):
        assert "error" not in results[name], results[name]["error"]
        return results[name]

    return result


def workload(config_json, attention="full", **changes):
    """Eager attention computes the full square, and transformers trains no MTP module."""
    model = replace(from_hugging_face(config_json), mtp_modules=0)
    return Workload(model, (SEQ_LEN,), attention, **changes)


def test_every_architecture_that_transformers_implements_is_checked():
    assert set(ARCHITECTURES) - set(CASES) == {"kimi_k2"}


@pytest.mark.parametrize("name", CASES)
def test_flops_are_within_two_percent(measured, name, record_property):
    theirs = measured(name)
    # Both as a person writes a config, and as transformers saves it with every default.
    for config_json in (json.dumps(CASES[name]["config"]), theirs["saved_config"]):
        ours = workload(config_json).flops_per_token()
        assert ours == pytest.approx(theirs["flops_per_token"], rel=0.02)
    record_property("ratio", ours / theirs["flops_per_token"])


@pytest.mark.parametrize("name", CASES)
def test_causal_and_windowed_attention_count_the_keys_that_the_masks_let_through(measured, name):
    theirs = measured(name)
    for config_json in (json.dumps(CASES[name]["config"]), theirs["saved_config"]):
        causal, full = (
            next(t.flops for t in workload(config_json, rule).terms() if t.part is Part.SCORES)
            for rule in ("causal", "full")
        )
        keys = theirs["keys_by_layer"]
        # Our rule takes the mask's area, which leaves out half of the diagonal.
        assert causal / full * SEQ_LEN == pytest.approx(sum(keys) / len(keys), abs=0.51)


@pytest.mark.parametrize("name", ["recompute", "recompute_moe"])
def test_hardware_flops_under_full_recomputation(measured, name, record_property):
    ours = workload(measured(name)["saved_config"], recompute=FULL_RECOMPUTE)
    hardware = ours.flops_per_token() + ours.recomputed_flops_per_token()
    assert hardware == pytest.approx(measured(name)["flops_per_token"], rel=0.02)
    record_property("ratio", hardware / measured(name)["flops_per_token"])


@pytest.mark.parametrize("name", ["lora", "lora_all"])
def test_frozen_weights_with_adapters(measured, name, record_property):
    lora = Lora(32, on_mlp=name == "lora_all")
    ours = workload(measured(name)["saved_config"], lora=lora).flops_per_token()
    assert ours == pytest.approx(measured(name)["flops_per_token"], rel=0.02)
    record_property("ratio", ours / measured(name)["flops_per_token"])
