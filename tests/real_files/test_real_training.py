import pytest

from support import DATA, expected, has_note, needs_data, only_job, per_gpu, report

pytestmark = [needs_data, pytest.mark.system]
TRAINING = DATA / "training"


def facts_of(name):
    known = expected("training")
    return next(
        part[name] for part in (known, *known.values()) if isinstance(part, dict) and name in part
    )


def named(*patterns):
    return sorted(str(path.relative_to(TRAINING)) for p in patterns for path in TRAINING.glob(p))


def test_coreweaves_405b_on_2496_gpus():
    result = TRAINING / "mlperf/v5.0_coreweave_405b_2496xGB200/result_0.txt.gz"
    job = only_job(result, "--precision", "fp8")
    assert (job["gpus"], round(job["time_to_train_s"], 1)) == (2496, 1615.6)
    assert round(job["median_step_s"], 3) == 5.822
    assert job["tflops_per_gpu"] == pytest.approx(1776, rel=0.02)
    assert round(job["mfu"], 2) == 0.35
    assert round(per_gpu(job)["eval"]) == 92
    assert 520 <= per_gpu(job)["startup"] <= 530


def test_each_result_in_a_folder_is_a_job():
    jobs = report(TRAINING / "mlperf/v5.0_coreweave_405b_2496xGB200")["jobs"]
    assert [round(job["time_to_train_s"] / 60, 2) for job in jobs] == [26.93, 27.02, 26.99]
    assert all(has_note(job, "against the BF16 peak") for job in jobs)


def test_megatron_has_no_mfu_until_the_gpu_is_named():
    log = TRAINING / "megatron/llama1b_56gpu_resumed_2340717.out.gz"
    job = only_job(log)
    assert (job["gpus"], job["mfu"]) == (56, None)
    assert job["tflops_per_gpu"] == pytest.approx(332, rel=0.02)
    assert has_note(job, "--gpu")
    assert only_job(log, "--gpu", "GH200")["mfu"] == pytest.approx(332 / 989, rel=0.02)


@pytest.mark.parametrize("name", named("mlperf/*/result_0*", "mlperf/reference/*"))
def test_mlperf_logs(name):
    job, facts = only_job(TRAINING / name), facts_of(name)
    assert (job["steps"], job["gpus"]) == (facts["steps"], facts.get("gpus"))
    assert job["time_to_train_s"] == pytest.approx(facts.get("run_s"))
    if "flops_per_token_causal" in facts:
        assert job["flops_per_token"] == facts["flops_per_token_causal"]
    step_s = facts.get("median_step_s") or facts.get("mean_step_s_excluding_eval")
    assert job["median_step_s"] == (step_s and pytest.approx(step_s, rel=0.03))
    if job["gpus"]:
        assert per_gpu(job)["eval"] == pytest.approx(facts["eval_s"], abs=0.01)


@pytest.mark.parametrize("name", named("megatron/*.out.gz", "megatron_deepspeed/*"))
def test_megatron_logs(name):
    job, facts = only_job(TRAINING / name), facts_of(name)
    assert (job["gpus"], job["attempts"], job["coverage"]) == (facts["gpus"], 1, 1)
    assert job["steps"] == facts["iteration_lines"] * facts["log_interval"]
    assert job["median_step_s"] == pytest.approx(facts["median_step_s"], rel=0.03)
    at_median = job["flops_per_token"] * facts["tokens_per_s_at_median"] / job["gpus"] / 1e12
    assert at_median == pytest.approx(
        facts["recomputed_tflops_half_attention_no_recompute"], rel=0.002
    )


def test_a_folder_of_unrelated_logs_stays_apart():
    jobs = report(TRAINING / "megatron", TRAINING / "megatron_deepspeed")["jobs"]
    assert [job["attempts"] for job in jobs] == [1] * 7


@pytest.mark.parametrize("name", named("torchtitan/*.*", "torchtitan/crash_chain/*"))
def test_torchtitan_logs(name):
    job, facts = only_job(TRAINING / name), facts_of(name)
    spans = [one["last_logged_step"] - one["starts_at_step"] + 1 for one in facts["attempts"]]
    assert (job["attempts"], job["steps"]) == (len(spans), sum(spans))
    assert job["repeated_steps"] == facts["repeated_steps_at_least"]
    assert job["median_step_s"] == pytest.approx(facts["median_step_s"], rel=0.03)
    assert job["gpu_model"] == facts["gpu"]
    if facts["gpu"]:
        at_median = facts["global_batch"] * facts["seq_len"] / job["median_step_s"]
        printed = facts["printed_tps_per_gpu_median"] * job["gpus"]
        assert at_median == pytest.approx(printed, rel=0.01)
        # Ours is a mean, which a slow stretch pulls below the median.
        assert 0.95 < job["tokens_per_s"] / printed < 1.01


def test_torchtitan_logs_in_one_folder_join_only_where_they_continue():
    jobs = report(TRAINING / "torchtitan")["jobs"]
    found = [(job["attempts"], job["repeated_steps"]) for job in jobs]
    assert found == [(3, 460), (2, 0), (6, 712), (1, 0), (1, 0)]


@pytest.mark.parametrize(
    ("name", "steps", "step_s"),
    [
        *((name, "complete_step_lines", "median_step_s") for name in named("llmc/*")),
        *((name, "step_lines", "median_step_s") for name in named("nemo/*", "maxtext/*")),
        *((name, "global_step", "mean_step_s") for name in named("hf/*")),
        *((name, "last_step", "median_step_s_by_wall_time") for name in named("megatron/*/ev*")),
    ],
)
def test_other_trainers_logs(name, steps, step_s):
    job, facts = only_job(TRAINING / name), facts_of(name)
    assert job["steps"] == facts[steps]
    assert job["median_step_s"] == (facts[step_s] and pytest.approx(facts[step_s], rel=0.03))
    assert facts[step_s] or has_note(job, "there is no step time")
    if facts.get("nan_loss_steps"):
        assert (job["goodput"], job["mfu"]) == (0, pytest.approx(0.37, abs=0.006))
    if printed := facts.get("printed_tflops_median"):
        assert job["tflops_per_gpu"] == pytest.approx(printed, rel=0.01)
