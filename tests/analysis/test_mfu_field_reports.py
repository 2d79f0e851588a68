"""Ways in which other tools have got MFU wrong. Each test names its public report."""

import re

import pytest

from flopledger.core.gpus import GPUS

from calculations import calculate, config_file
from samples import CONFIG, megatron
from support import has_note, only_job, run, write

LLAMA_8B = ("--model", "llama-3.1-8b", "--seq-len", 8192)


def terms(folder, **changes):
    answer = calculate("--model", config_file(folder, **CONFIG | changes), "--seq-len", 8)
    return {term["term"]: term["multiply_adds"] for term in answer["terms"]}


def test_an_unlisted_gpu_gets_no_default_peak_and_an_mfu_over_one_is_flagged():
    """AMD-AGI/Primus, pull 772."""
    flags = (*LLAMA_8B, "--tokens-per-gpu-s", 34128)
    unlisted = calculate(*flags, "--gpu", "AMD Instinct MI999X")
    assert (round(unlisted["tflops_per_gpu"]), unlisted["mfu"]) == (1757, None)
    assert has_note(unlisted, "--peak-tflops")
    assert has_note(calculate(*flags, "--gpu", "A100"), "563% is impossible")


def test_peaks_are_dense_and_have_a_source():
    """pytorch/torchtitan, pull 1393."""
    assert calculate(*LLAMA_8B, "--gpu", "NVIDIA B200")["peak_tflops"] == 2250
    assert [gpu.name for gpu in GPUS if not re.search(r"@|, pull \d", gpu.source)] == []


def test_the_a100s_peak_gives_a_published_mfu():
    """allenai/OLMo-core, pull 614. The run is GPT-3 in arXiv 2205.05198."""
    model = ("--model", "gpt3-175b", "--seq-len", 2048, "--attention", "full")
    pace = ("--step-s", 13.75, "--global-batch", 64, "--gpus", 64)
    mfu = calculate(*model, *pace, "--gpu", "NVIDIA A100-SXM4-80GB")["mfu"]
    assert mfu == pytest.approx(0.514, abs=0.001)


def test_an_mi250x_has_the_peak_of_one_die():
    """pytorch/torchtitan, pull 928."""
    assert calculate(*LLAMA_8B, "--gpu", "AMD Instinct MI250X")["peak_tflops"] == 383 / 2


def test_the_real_mlp_width_and_gating(tmp_path):
    """NVIDIA/Megatron-LM, pull 682."""
    assert terms(tmp_path, intermediate_size=170)["dense MLP"] == 2 * 3 * 64 * 170
    plain = terms(tmp_path, intermediate_size=170, model_type="gpt_neox")
    assert plain["dense MLP"] == 2 * 2 * 64 * 170


def test_experts_have_their_own_width_and_dense_layers_keep_theirs(tmp_path):
    """alibaba/Pai-Megatron-Patch, issue 485."""
    experts = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 24}
    found = terms(tmp_path, model_type="qwen3_moe", mlp_only_layers=[0], **experts)
    assert (found["routed experts"], found["dense MLP"]) == (4 * 3 * 64 * 24, 3 * 64 * 128)


def test_the_vocabulary_counts_once_tied_or_not(tmp_path):
    """huggingface/trl, pull 6709."""
    tied, untied = (terms(tmp_path, tie_word_embeddings=is_tied) for is_tied in (True, False))
    assert tied == untied
    assert untied["output projection"] == 64 * 1000


def test_a_resumed_log_counts_only_its_own_tokens(tmp_path):
    """huggingface/transformers, issue 40560. The log's consumed samples include earlier runs."""
    job = only_job(megatron(first=901, last=910).write(tmp_path / "log"))
    assert job["tokens_per_s"] == pytest.approx(64 * 8192 / 10)


@pytest.mark.parametrize(
    "printed",
    [
        "throughput per GPU (TFLOP/s/GPU): 999.9",
        "throughput per GPU (TFLOP/s/GPU): 999.9/888.8",
        "compute per GPU (TFLOP/s/GPU): 999.9 (avg 888.8)",
    ],
)
def test_any_layout_of_the_trainers_tflops_leaves_ours_to_the_step_time(tmp_path, printed):
    """AMD-AGI/Primus, pull 926."""
    plain = megatron().write(tmp_path / "plain").read_text()
    text = plain.replace("| global batch size", f"| {printed} | global batch size")
    assert text.count(printed) == 10
    job = only_job(write(tmp_path / "log", text))
    assert job["tflops_per_gpu"] == pytest.approx(51_470_401_536 * 64 * 8192 / 10 / 8 / 1e12)
    assert job["trainer_tflops_per_gpu"] == 999.9


def test_no_steps_is_an_error_and_the_step_count_decides_completion(tmp_path):
    """ROCm/cvs, pull 177."""
    result = run("report", megatron(last=0).write(tmp_path / "empty"))
    assert (result.exit_code, "step" in result.stderr) == (1, True)
    states = [only_job(megatron(planned=n).write(tmp_path / str(n)))["state"] for n in (10, 11)]
    assert states == ["COMPLETED", None]
