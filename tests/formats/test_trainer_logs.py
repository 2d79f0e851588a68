import pytest

from flopledger.simulator.formats.megatron_log import MegatronLog, stamp

from samples import TEXT_SAMPLES, megatron, mllog, mllog_line
from support import T0, has_note, only_job, per_gpu, report, run, write

LLAMA_8B_FLOPS = 51_470_401_536


def cancelled(at_s, why=""):
    when = stamp(T0 + at_s, "%Y-%m-%dT%H:%M:%S")
    return f"slurmstepd: error: *** JOB 4711 ON n1 CANCELLED AT {when}{why} ***"


@pytest.mark.parametrize(
    "prefix", ["55: ", "0: [default3]:", "[rank0]:", "node-7: ", "[1,0]<stdout>:"]
)
def test_launcher_prefixes(tmp_path, prefix):
    text = "".join(f"{prefix}{line}\n" for line in megatron().lines)
    job = only_job(write(tmp_path / "log", text))
    assert per_gpu(job) == {"productive": 100, "startup": 60}
    assert job["flops_per_token"] == LLAMA_8B_FLOPS


@pytest.mark.parametrize("argument", ["ffn_hidden_size", "group_query_attention"])
def test_an_argument_torn_anywhere_by_srun_is_mended(tmp_path, argument):
    whole = next(line for line in megatron().lines if argument in line)
    cuts = [1, 2, 6, len(argument) + 2, len(argument) + 3, 30, *range(len(whole) - 6, len(whole))]
    for cut in cuts:
        log = megatron(from_s=cut * 1000)
        at = log.lines.index(whole)
        log.lines[at : at + 1] = [whole[:cut], whole[cut:]]
        write(tmp_path / f"cut{cut}", "".join(f"0: {line}\n" for line in log.lines))
    counts = {job["job_id"]: job["flops_per_token"] for job in report(tmp_path)["jobs"]}
    assert counts == {f"cut{cut}": LLAMA_8B_FLOPS for cut in cuts}


def test_a_log_with_no_step_is_an_error(tmp_path):
    result = run("report", megatron(last=0).write(tmp_path / "died.out"))
    assert (result.exit_code, result.stdout) == (1, "")
    assert "died.out: no training step was found" in result.stderr


def test_restart_inside_one_file(tmp_path):
    log = megatron(1, 10)
    log.save(10, 5)
    log.step(11, T0 + 175, 10)
    log.lines.append(cancelled(200, " DUE TO NODE FAILURE"))
    job = only_job(megatron(11, 20, from_s=500, log=log, planned=20).write(tmp_path / "log"))
    assert (job["attempts"], job["steps"], job["repeated_steps"]) == (2, 21, 1)
    assert per_gpu(job) == {
        "productive": 200,
        "startup": 100,
        "restore": 20,
        "checkpoint": 5,
        "lost_work": 10,
        "stall": 25,
    }


def test_the_error_stream_says_how_the_job_ended(tmp_path):
    megatron().write(tmp_path / "run-4711.out")
    assert only_job(tmp_path)["state"] is None
    write(tmp_path / "run-4711.err", cancelled(190, " DUE TO TIME LIMIT"))
    job = only_job(tmp_path)
    assert (job["state"], per_gpu(job)) == (
        "TIMEOUT",
        {"startup": 60, "lost_work": 100, "stall": 30},
    )


def test_a_traceback_at_exit_does_not_fail_a_finished_run(tmp_path):
    log = megatron(planned=10)
    log.lines.append("Traceback (most recent call last):")
    assert only_job(log.write(tmp_path / "log"))["state"] == "COMPLETED"


def test_a_batch_script_in_another_zone_adds_no_stall(tmp_path):
    log = megatron(planned=10)
    shell = [stamp(T0 + 7200 + s, "%a %b %d %H:%M:%S CEST %Y") for s in (-10, 170)]
    log.lines = [f"START TIME: {shell[0]}", *log.lines, f"END TIME: {shell[1]}"]
    job = only_job(log.write(tmp_path / "log"))
    assert per_gpu(job) == {"productive": 100, "startup": 60}
    assert has_note(job, "clock disagrees")


def test_sparse_steps_with_no_times_and_an_evaluation_inside_the_timer(tmp_path):
    log = megatron(last=0, planned=50, log_interval=10)
    for n in range(10, 51, 10):
        log.step(n, None, 2 + 4 * (n == 40))
        log.lines += [" validation loss at iteration 30 | lm loss value: 3.1 |"] * (n == 30)
    job = only_job(log.write(tmp_path / "log"))
    assert (job["steps"], per_gpu(job)) == (50, {"productive": 100, "startup": 60, "eval": 40})


def test_timestamps_in_whole_seconds_do_not_blur_short_steps(tmp_path):
    log = MegatronLog(batch=64, last_step=200)
    log.launch(T0, 8)
    for n in range(1, 201):
        log.step(n, int(T0 + 10.4 + 0.3 * n), 0.3)
    job = only_job(log.write(tmp_path / "log"))
    assert job["tokens_per_s"] == pytest.approx(64 * 8192 / 0.3, rel=0.01)


def test_mlperf_result_with_its_side_files(tmp_path):
    write(tmp_path / "system.json", TEXT_SAMPLES["mlperf_system"])
    write(tmp_path / "scaling.json", TEXT_SAMPLES["mlperf_scaling"])
    job = only_job(write(tmp_path / "result_0.txt", mllog()))
    assert (job["gpus"], job["time_to_train_s"], job["peak_tflops"]) == (8, 25, 989)
    assert per_gpu(job) == {"productive": 20, "startup": 50, "eval": 5}
    assert has_note(job, "1.2500")


@pytest.mark.parametrize(
    ("key", "value", "field", "every"),
    [
        ("tracked_stats", {"train_step_timing in s": 5.0}, "step", 1),
        ("eval_accuracy", 2.7, "epoch_num", 4),
    ],
)
def test_mlperf_gpt3_counts_its_progress_in_tokens(tmp_path, key, value, field, every):
    lines = [
        mllog_line("submission_benchmark", 0, "gpt3"),
        mllog_line("global_batch_size", 0, 1024),
        mllog_line("run_start", 10),
    ]
    for n in range(every, 13, every):
        lines.append(mllog_line(key, 10 + 5 * n, value, **{field: n * 1024 * 2048}))
    job = only_job(write(tmp_path / "result_0.txt", "".join(lines)))
    assert (job["steps"], job["median_step_s"]) == (12, 5)


def test_mlperf_lora_has_the_benchmarks_sequence_length(tmp_path):
    text = mllog().replace("llama31_8b", "llama2_70b_lora").replace("max_sequence_length", "seed")
    assert only_job(write(tmp_path / "result_0.txt", text))["tokens_per_s"] == 32 * 8192 / 2


def test_a_high_mfu_in_an_assumed_precision_is_doubted(tmp_path):
    flags = (write(tmp_path / "result_0.txt", mllog()), "--gpu", "H100", "--gpus", 8)
    assert has_note(only_job(*flags), "85% is unlikely in BF16")
    assert not has_note(only_job(*flags, "--precision", "bf16"), "unlikely")


def test_mlperf_system_is_found_in_the_submission_layout(tmp_path):
    write(tmp_path / "systems" / "pod.json", TEXT_SAMPLES["mlperf_system"])
    log = write(tmp_path / "results" / "pod" / "llama31_8b" / "result_0.txt", mllog())
    assert only_job(log)["gpus"] == 8


def test_mlperf_with_no_system_has_no_gpu_hours(tmp_path):
    job = only_job(write(tmp_path / "result_0.txt", mllog()))
    assert (job["gpus"], job["gpu_hours"], job["ledger"], job["tflops_per_gpu"]) == (None,) * 4
    assert job["goodput"] == pytest.approx(20 / 75)
    assert has_note(job, "--gpus")


def test_each_mlperf_run_in_a_file_is_a_job_and_an_aborted_one_has_no_time(tmp_path):
    text = mllog() + mllog_line("cache_clear", 990) + mllog("aborted", from_s=1000)
    jobs = report(write(tmp_path / "all.txt", text))["jobs"]
    assert [job["time_to_train_s"] for job in jobs] == [25, None]
