"""Published figures, real configs and the surveyed peaks, through the calculator."""

import csv

import pytest

from flopledger.core.gpus import find_gpu
from flopledger.core.models import find_preset, from_hugging_face

from calculations import calculate, config_file, published_rows
from support import DATA, expected, has_note, needs_data, only_job

pytestmark = needs_data
TRAINING = DATA / "training"
CONFIGS = sorted(TRAINING.glob("configs/*.json"))
# Rounded, or counted by a rule that is not offered.
EXEMPT = ("P11", "P13", "P15", "P19", "P23", "P37", "P44")
COLUMNS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn": "intermediate_size",
    "vocab": "vocab_size",
    "experts": "n_routed_experts",
    "top_k": "num_experts_per_tok",
    "expert_ffn": "moe_intermediate_size",
    "shared_experts": "n_shared_experts",
    "dense_layers": "first_k_dense_replace",
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "qk_nope_dim": "qk_nope_head_dim",
    "v_dim": "v_head_dim",
    "qk_rope_dim": "qk_rope_head_dim",
    "window": "sliding_window",
    "mtp_layers_counted": "num_nextn_predict_layers",
}


def table(name):
    path = TRAINING / name
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


PUBLISHED = [
    row
    for row in table("published_mfu.csv")
    if row["consistent"] == "yes" and row["id"] not in EXEMPT
]


@pytest.mark.parametrize("row", PUBLISHED, ids=lambda row: row["id"])
def test_published_figures_within_one_percent(row, tmp_path):
    sizes = {key: int(row[column]) for column, key in COLUMNS.items() if row[column]}
    kind = "gpt_oss" if row["window"] else "llama" if row["gated"] == "1" else "gpt_neox"
    flags = ["--model", config_file(tmp_path, model_type=kind, **sizes)]
    flags += ["--seq-len", row["seq_len"], "--tokens-per-gpu-s", row["tokens_per_s_per_gpu"]]
    flags += ["--gpu", row["gpu"], "--attention", row["attention"].replace("half", "causal")]
    flags += ["--params", row["n_params_used"]] * bool(row["n_params_used"])
    flags += ["--precision", "fp8"] * (row["precision"] == "amp_fp8")
    flags += ["--recompute", "full"] * row["recompute_counted"].startswith("full")
    answer = calculate(*flags)
    tflops = answer["hardware_tflops_per_gpu"] or answer["tflops_per_gpu"]
    pairs = [
        (tflops, row["published_tflops_per_gpu"]),
        (100 * answer["mfu"], row["published_mfu_pct"]),
    ]
    ours, theirs = zip(*((one, float(other)) for one, other in pairs if other), strict=True)
    assert ours == pytest.approx(theirs, rel=0.01)


def test_the_manual_quotes_each_of_them():
    quoted = [
        (float(row["Tokens/s"].replace(",", "")), float(row["Published"].rstrip("%")))
        for row in published_rows()
    ]
    assert quoted == [
        (
            float(row["tokens_per_s_per_gpu"]),
            float(row["published_mfu_pct"] or row["published_tflops_per_gpu"]),
        )
        for row in PUBLISHED
    ]


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_real_configs(path):
    facts = expected("training")["files"][f"configs/{path.name}"]
    flags = ("--model", path, "--seq-len", 4096, "--mtp", 0)
    causal = facts.get("flops_per_token_seq4096_causal_exact_window")
    causal = causal or facts["flops_per_token_seq4096_causal_window_ignored"]
    assert calculate(*flags)["flops_per_token"] == causal
    full = calculate(*flags, "--attention", "full")["flops_per_token"]
    assert full == facts["flops_per_token_seq4096_full_attention"]
    assert from_hugging_face(path.read_text()) == find_preset(path.stem)


@pytest.mark.parametrize("row", table("gpu_peaks.csv"), ids=lambda row: row["gpu"])
def test_every_surveyed_name_has_every_surveyed_peak(row):
    suffix = "_dense_tflops"
    peaks = {k.removesuffix(suffix): float(v) for k, v in row.items() if k.endswith(suffix) and v}
    for name in row["reported_names"].split("|"):
        assert find_gpu(name).peaks_tflops == pytest.approx(peaks, rel=0.01)


def test_an_mfu_printed_against_an_a100s_peak_is_not_repeated():
    log = TRAINING / "torchtitan/llama1b_4xRTX6000Ada_pp4.log.gz"
    job = only_job(log)
    assert (job["mfu"], job["peak_tflops"], job["trainer_mfu"]) == (None, None, None)
    assert has_note(job, "against an A100's peak of 312 TFLOP/s, not that of the NVIDIA RTX 6000")
    assert job["trainer_difference"].startswith("It likely counts the full square of attention.")
    # By its own rule the median step reaches its figure; our mean includes a slow stretch.
    job = only_job(log, "--attention", "full", "--peak-tflops", 100)
    assert job["trainer_difference"].startswith("Its figure is of the median step")
    assert 0.95 < job["mfu"] * 100 / job["trainer_tflops_per_gpu"] < 1


def test_megatron_deepspeeds_figure_is_explained():
    job = only_job(
        TRAINING / "megatron_deepspeed/qwen7b_16gpu_baseline.log.gz", "--peak-tflops", 125
    )
    assert job["trainer_tflops_per_gpu"] == 6.64
    assert job["trainer_difference"] == (
        "It likely counts the full square of attention, drops the key and value projections and "
        "counts recomputation."
    )
    assert job["mfu"] < job["hfu"] < job["mfu"] * 4 / 3


@pytest.mark.parametrize(
    "name",
    [
        "megatron/llama1b_40gpu_killed_1861140.out.gz",
        "maxtext/maxtext_qwen0.6b_T4.log.gz",
        "llmc/gpt2_time_limit_11679010.log",
    ],
)
def test_trainers_that_count_as_we_do_agree_with_us(name):
    job = only_job(TRAINING / name)
    assert job["tflops_per_gpu"] == pytest.approx(job["trainer_tflops_per_gpu"], rel=0.01)
    assert job["trainer_difference"] is None
