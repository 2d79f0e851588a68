"""A trainer's own figure, worked out here by its formula, beside ours."""

import pytest

from flopledger.analytics.mfu.peak import find_peak
from flopledger.analytics.mfu.trainer_figures import Ours, trainer_figures
from flopledger.analytics.mfu.workload import count_flops
from flopledger.core.options import Options

TOKENS_PER_GPU_S = 5000
# Llama 3.1 8B at 8,192 tokens.
WEIGHTS, EMBEDDING, KEYS_AND_VALUES = 7_504_658_432, 4096 * 128256, 32 * 2 * 4096 * 1024
SQUARE = 32 * 12 * 4096 * 8192
CAUSAL = 6 * WEIGHTS + SQUARE / 2


def figures(flops_per_token=None, gpu="H100", pace=1.0, flags=(), **stated):
    options = Options(**{"model": "llama-3.1-8b", "seq_len": 8192, "gpu": gpu, **dict(flags)})
    if flops_per_token:
        stated["printed_tflops"] = flops_per_token * TOKENS_PER_GPU_S / 1e12
    settings = {name: str(value) for name, value in stated.items()}
    count = count_flops(settings, options)
    tflops = count.flops_per_token * TOKENS_PER_GPU_S * pace / 1e12
    ours = Ours(count.workload, count.flops_per_token, TOKENS_PER_GPU_S, tflops)
    return trainer_figures(settings, ours, find_peak(settings, options, []))


@pytest.mark.parametrize(
    ("theirs", "stated", "reason"),
    [
        (CAUSAL * 1.01, {"trainer": "megatron"}, None),
        (6 * WEIGHTS + SQUARE, {"trainer": "torchtitan"}, "counts the full square of attention"),
        (6 * WEIGHTS + SQUARE, {"trainer": "megatron"}, "counts the full square of attention"),
        (6 * WEIGHTS, {}, "leaves out attention"),
        (CAUSAL + 6 * EMBEDDING, {}, "counts the input embedding"),
        (CAUSAL, {"lora": True}, "counts frozen weights as trained"),
        (
            (6 * (WEIGHTS - KEYS_AND_VALUES) + SQUARE) * 4 / 3,
            {"trainer": "megatron_deepspeed", "recompute": "full"},
            "counts the full square of attention, drops the key and value projections and "
            "counts recomputation",
        ),
    ],
)
def test_the_convention_behind_a_difference(theirs, stated, reason):
    assert figures(theirs, **stated).difference == (reason and f"It likely {reason}.")


def test_early_megatron_deepspeed_counts_only_the_layers_twice():
    theirs = 96 * 12 * 768**2 * (1 + 2048 / (6 * 768) + 50257 / (16 * 12 * 768))
    flags = {"model": "gpt2", "seq_len": 2048}
    printed = figures(theirs, flags=flags, trainer="megatron_deepspeed", recompute="full")
    assert printed.difference.endswith("full square of attention and counts recomputation.")


def test_no_reason_is_made_up_for_a_figure_that_nothing_explains():
    difference = figures(2 * CAUSAL, trainer="torchtitan").difference
    assert "102.9 GFLOPs a token, which no known convention gives" in difference


def test_slow_steps_part_a_median_from_a_mean():
    assert figures(CAUSAL, pace=0.9).difference.startswith("Its figure is of the median step")


def test_a_different_peak_is_named():
    printed = figures(CAUSAL, flags={"precision": "fp8"}, printed_mfu=CAUSAL * 5000 / 989e12)
    assert printed.difference == "It divides by a peak of 989 TFLOP/s, not 1,979."


@pytest.mark.parametrize(
    "stated",
    [
        {"trainer": "nanogpt"},
        {"trainer": "tensorboard", "printed_tflops": 156},
        {"printed_peak_is_fallback": True, "printed_peak_tflops": 312},
    ],
)
def test_an_mfu_against_a_default_peak_is_repeated_only_on_that_gpu(stated):
    printed = figures(gpu="NVIDIA RTX 6000 Ada Generation", printed_mfu=0.5, **stated)
    assert (printed.mfu, printed.tflops_per_gpu) == (None, 156)
    assert "an A100's peak of 312 TFLOP/s, not that of the NVIDIA RTX 6000" in printed.notes[0]
    assert figures(gpu="A100", printed_mfu=0.5, **stated).mfu == 0.5


@pytest.mark.parametrize("text", ["nan", "inf", "-1", "0", "N/A"])
def test_a_figure_that_is_no_rate_is_left_out(text):
    printed = figures(printed_tflops=text, printed_mfu=text)
    assert (printed.tflops_per_gpu, printed.mfu, printed.difference) == (None, None, None)
