import json

import pytest

from flopledger.analytics.mfu.flops import Workload
from flopledger.core.models import find_preset

from samples import CONFIG, megatron
from support import T0, event, has_note, only_job, run, steps, write, write_events

# CONFIG, by hand: 2 layers of 12,288 + 24,576 weights, and 64,000 in the output projection.
WEIGHTS = 2 * (12_288 + 24_576) + 64_000


@pytest.fixture
def log(tmp_path):
    return lambda **arguments: megatron(**arguments).write(tmp_path / "log")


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


def test_a_job_that_recomputes_shows_hfu_beside_an_unchanged_mfu(log):
    path = log(recompute_granularity="full", recompute_method="uniform")
    job = only_job(path, "--gpu", "H100")
    assert (job["flops_per_token"], job["recompute"]) == (51_470_401_536, "full")
    layers = 1 - 6 * 4096 * 128256 / 51_470_401_536
    assert job["hfu"] == pytest.approx(job["mfu"] * (1 + layers / 3))
    assert "HFU        44.8% with full recomputation" in run("report", path, "--gpu", "H100").stdout


def test_a_megatron_log_of_a_sparse_model(log):
    experts = {"num_experts": 8, "moe_router_topk": 2, "moe_layer_freq": 1}
    job = only_job(log(**experts, padded_vocab_size=32000, seq_length=4096))
    assert (
        job["flops_per_token"] == Workload(find_preset("mixtral-8x7b"), (4096,)).flops_per_token()
    )
    assert (job["hfu"], job["recompute"]) == (None, None)


def test_a_resume_that_starts_to_recompute_is_the_same_job(tmp_path):
    megatron(1, 10).write(tmp_path / "a.log")
    megatron(11, 20, from_s=1000, recompute_granularity="full").write(tmp_path / "b.log")
    job = only_job(tmp_path, "--gpu", "H100")
    assert job["attempts"] == 2
    assert job["hfu"] / job["mfu"] == pytest.approx(1 + 0.9388 / 3 / 2, abs=1e-3)


def test_an_import_keeps_a_custom_gpu_and_the_ways_of_counting(tmp_path, log, store):
    settings = write(tmp_path / "s.toml", '[[custom_gpu]]\nname = "Acme Z9"\nbf16_tflops = 500\n')
    flags = ("--gpu", "ACME-Z9-96GB", "--packed-lengths", "2048", "--config", settings)
    assert run("import", log(), "--store", store, *flags).exit_code == 0
    job = only_job("--store", store, "--price", "1")
    assert (
        job["flops_per_token"] == Workload(find_preset("llama-3.1-8b"), (2048,)).flops_per_token()
    )
    assert (job["peak_tflops"], job["peak_source"]) == (500, "the settings file")
