import shutil

import pytest
from in_memory import found, of_attempts

from support import DATA, needs_data, per_gpu, report

pytestmark = needs_data


@pytest.fixture(scope="module")
def jobs():
    patterns = ("torchtitan/crash_*", "megatron/llama1b_*", "llmc/gpt2_nan_*")
    paths = [path for pattern in patterns for path in (DATA / "training").glob(pattern)]
    return {job["job_id"]: job for job in report(*paths)["jobs"]}


def test_a_chain_of_three_logs(jobs):
    assert of_attempts(jobs["1_train_original_12500"], "cause", "repeated_steps") == [
        ("completed", 0),
        ("program_error", 460),
        (None, 0),
    ]


def test_a_crash_loop_in_one_log(jobs):
    job = jobs["crash_loop_one_file"]
    assert (job["attempts"], job["repeated_steps"]) == (6, 712)
    details = [detail or "" for (detail,) in of_attempts(job, "cause_detail")]
    assert sum("device-side assert" in detail for detail in details) == 3
    assert "too seldom" in found(job, "checkpoint_interval")[0]["summary"]


def test_megatron_at_its_time_limit(jobs):
    job = jobs["llama1b_40gpu_killed_1861140"]
    assert of_attempts(job, "cause", "last_step") == [("time_limit", 344)]
    assert per_gpu(job)["lost_work"] == pytest.approx(44 * job["median_step_s"], rel=0.05)


def test_megatron_hung_after_its_last_step(jobs):
    job = jobs["llama1b_56gpu_resumed_2340717"]
    assert of_attempts(job, "cause") == [("watchdog",)]
    assert 600 < per_gpu(job)["stall"] < 715
    assert "lost_work" not in per_gpu(job)


def test_sixteen_hours_of_nan(jobs):
    job = jobs["gpt2_nan_loss_11679031"]
    (finding,) = job["findings"]
    assert (job["goodput"], finding["kind"]) == (0, "diverged")
    assert finding["cost_gpu_hours"] == pytest.approx(16.6, abs=0.05)
    at_median = 524_288 * job["flops_per_token"] / job["median_step_s"] / 312e12
    assert (round(at_median, 2), round(job["mfu"], 3)) == (0.37, 0.365)


def test_two_jobs_that_shared_a_host_and_a_folder(tmp_path):
    for trace in (DATA / "nccl/inspector").glob("shared_host_job_*/*"):
        shutil.copy(trace, tmp_path)
    assert [(job["ranks"], job["collectives"]) for job in report(tmp_path)["jobs"]] == [
        (2, 448)
    ] * 2
