import json

import pytest

from flopledger.analytics.flops import flops_per_token
from flopledger.core.gpus import GPUS, find_gpu
from flopledger.core.models import find_preset

from samples import CONFIG, megatron
from support import T0, event, has_note, only_job, run, steps, write, write_events

# CONFIG, by hand: 2 layers of 12,288 + 24,576 weights, and 64,000 in the output projection.
WEIGHTS = 2 * (12_288 + 24_576) + 64_000


@pytest.fixture
def log(tmp_path):
    return lambda **arguments: megatron(**arguments).write(tmp_path / "log")


@pytest.mark.parametrize(
    ("preset", "billions"),
    [("llama-3.1-8b", 8.03), ("Llama-3.1-70B", 70.55), ("llama31_405b", 405.85)],
)
def test_presets_have_their_published_parameter_counts(preset, billions):
    model = find_preset(preset)
    with_embedding = flops_per_token(model, 0) / 6 + model.hidden * model.vocab
    assert with_embedding / 1e9 == pytest.approx(billions, abs=0.01)


@pytest.mark.parametrize(("rule", "keys"), [("causal", 50), ("full", 100), ("none", 0)])
def test_a_config_beside_the_log_and_each_attention_rule(tmp_path, rule, keys):
    write(tmp_path / "config.json", json.dumps(CONFIG))
    write_events(tmp_path / "e.csv", steps(1, 5, 0, tokens=1000, gpus=2, seq_len=100))
    job = only_job(tmp_path, "--attention", rule, "--peak-tflops", "1")
    assert job["flops_per_token"] == 6 * WEIGHTS + 2 * 12 * 64 * keys
    assert job["mfu"] == pytest.approx(job["flops_per_token"] * 100 / 2 / 1e12)


def test_mfu_counts_lost_steps_but_not_hangs_and_effective_mfu_the_reverse(tmp_path):
    table = [
        event(
            "start",
            0,
            gpus=8,
            gpu_model="H100",
            model="llama-3.1-8b",
            seq_len=8192,
            global_batch=64,
        ),
        *steps(1, 5, 0),
        *steps(6, 10, 350),
        event("checkpoint", 380, step=8),
        event("end", 400, state="FAILED"),
    ]
    job = only_job(write_events(tmp_path / "e.csv", table))
    mfu = 51_470_401_536 * 64 * 8192 / 10 / 8 / 989e12
    assert (job["mfu"], job["effective_mfu"]) == pytest.approx((mfu, mfu * 80 / 400))
    assert (job["precision"], job["precision_assumed"]) == ("bf16", True)
    assert has_note(job, "--precision")


def test_an_unknown_gpu_gives_tflops_and_names_the_flag(log):
    job = only_job(log(), "--gpu", "Acme Z9")
    assert (job["mfu"], job["peak_tflops"], round(job["tflops_per_gpu"])) == (None, None, 337)
    assert has_note(job, "--peak-tflops")


def test_the_logs_precision_picks_the_peak_and_the_flag_outranks_it(log):
    assert only_job(log(fp8="hybrid"), "--gpu", "H100")["peak_tflops"] == 1979
    assert only_job(log(fp8="hybrid"), "--gpu", "H100", "--precision", "bf16")["peak_tflops"] == 989
    assert only_job(log(fp8="hybrid"), "--gpu", "A100")["mfu"] is None


def test_an_mfu_over_one_is_flagged_and_kept_out_of_the_verdict(log):
    job = only_job(log(), "--gpu", "A100")
    assert has_note(job, "108% is impossible")
    assert "MFU" not in job["verdict"]


def test_a_log_of_an_uncounted_architecture_names_it_and_the_way_out(log):
    job = only_job(log(hybrid_override_pattern="M-M*"), "--gpu", "H100")
    assert (job["flops_per_token"], job["mfu"]) == (None, None)
    assert has_note(job, "hybrid layers")
    assert has_note(job, "--flops-per-token")


def test_an_unknown_architecture_is_refused_by_name(tmp_path, log):
    config = write(tmp_path / "m.json", json.dumps(CONFIG | {"model_type": "mamba"}))
    result = run("report", log(), "--model", config)
    assert result.exit_code == 2
    assert "'mamba'" in result.stderr


def test_tensor_activity_is_scaled_by_the_clock_and_trimmed_to_the_work(tmp_path):
    rows = [f"{T0 + s},NVIDIA H100 80GB HBM3,{0.6 if 3 <= s < 8 else 0},1525\n" for s in range(10)]
    job = only_job(
        write(tmp_path / "g.csv", "time,gpu_model,tensor_active,sm_clock\n" + "".join(rows))
    )
    assert (job["mfu"], job["mfu_source"], job["tflops_per_gpu"]) == (
        pytest.approx(0.5),
        "counters",
        None,
    )


@pytest.mark.parametrize(
    ("name", "known_as"),
    [
        ("NVIDIA Blackwell GPU (GB200)", "GB200"),
        ("NVIDIA-GH200-144G-HBM3e", "GH200"),
        ("NVIDIA A100 80GB PCIe", "A100"),
        ("NVIDIA H100 PCIe", "H100 PCIe"),
        ("nvidia_h100_80gb_hbm3", "H100"),
        ("NVIDIA H20", "H20"),
        *((name, None) for name in ("NVIDIA A10G", "GRID A100-10C", "a100_3g.20gb")),
    ],
)
def test_gpu_names(name, known_as):
    assert getattr(find_gpu(name), "name", None) == known_as


def test_each_listed_gpu_is_found_by_its_own_name():
    assert [find_gpu(gpu.name) for gpu in GPUS] == list(GPUS)
