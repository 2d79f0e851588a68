"""Trainers beside Megatron-LM and MLPerf. Most cases skip the store, which others exercise."""

import json
import math

import polars as pl
import pytest

from flopledger.analytics.assembly.logs import ASSEMBLERS
from flopledger.core.facts import LOG_FACTS, Kind
from flopledger.core.frames import with_epoch_us
from flopledger.core.models import find_preset, from_hugging_face, from_megatron
from flopledger.ingest.formats import detect, line_formats
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.reading import Reading
from flopledger.ingest.source import Source
from flopledger.simulator.formats.megatron_log import stamp

import trainer_samples as made
from samples import TEXT_SAMPLES, megatron
from support import T0, has_note, only_job, per_gpu, report, run, write
from trainer_samples import LLAMA_8B_FLOPS, text, titan, titan_line, titan_step

LLAMA_8B = find_preset("llama-3.1-8b")
SAVING = "Saving the checkpoint (or staging if async is enabled)."
SAVED = "Finished saving the checkpoint (or staging if async is enabled) in 5.00 seconds."


def assemble(name, frame):
    return ASSEMBLERS[name](with_epoch_us(frame).sort("line", "kind", "name").to_dicts())


@pytest.fixture
def attempts(tmp_path):
    def read(lines):
        source = Source(write(tmp_path / "log", text(lines)))
        found = detect(source)
        return assemble(found.name, found.read(Reading(source, TimeReader()))[LOG_FACTS])

    return read


def seconds(attempt):
    return ((attempt.steps["end_us"] - attempt.steps["start_us"]) / 1e6).to_list()


@pytest.mark.parametrize("own", line_formats(), ids=lambda found: found.name)
def test_a_live_stream_that_every_parser_reads_gives_the_same_attempts(own):
    def facts(formats):
        lines = enumerate(TEXT_SAMPLES[own.name].splitlines(), 1)
        rows = [
            fact | {"line": number}
            for number, line in lines
            for found in formats
            for fact in found.parse_line(line, TimeReader())
        ]
        return LOG_FACTS.from_rows(rows).unique(["line", "kind", "name"])

    others = facts([found for found in line_formats() if found is not own])
    assert others.filter(pl.col("kind") == Kind.STEP).is_empty()
    (alone,), (shared,) = (assemble(own.name, facts(f)) for f in ([own], line_formats()))
    assert alone.steps.equals(shared.steps)
    assert vars(alone) | {"steps": None} == vars(shared) | {"steps": None}


def test_no_path_from_a_log_is_stored(tmp_path, store):
    write(tmp_path / "in" / "titan", text(titan(first=5)))
    write(tmp_path / "in" / "llmc", text(made.llmc()))
    config = json.dumps({"model_type": "llama", "_name_or_path": "someone", "x": "/home/someone"})
    trained = made.events([(0, 0, "model_config", config), (9, 1, "train/loss", 2.0)])
    (tmp_path / "in" / "events_1").write_bytes(trained)
    (tmp_path / "in" / "events_2").write_bytes(made.megatron_events())
    run("import", tmp_path / "in", "--store", store)
    query = "SELECT uniq(stream), countIf(value LIKE '%someone%') FROM log_facts"
    assert run("sql", query, "--format", "TSV", "--store", store).stdout == "4\t0\n"


def test_torchtitan_with_a_save_an_evaluation_a_crash_and_a_resume(tmp_path):
    after = [
        *((160, SAVING), (165, SAVED)),
        (185, "validate step: 10  loss:  3.3000  memory: 26.01GiB(82.96%)  tps: 6,995"),
        *((185 + 10 * n, titan_step(10 + n)) for n in (1, 2, 3)),
    ]
    lines = titan() + [titan_line(*event) for event in after]
    lines.append(f"  time      : {stamp(T0 + 300, '%Y-%m-%d_%H:%M:%S')}")
    lines += titan(11, 20, from_s=350)
    lines.append(titan_line(510, "Saving a full checkpoint at last step, step 20."))
    lines += [titan_line(518, "Training completed"), "Traceback (most recent call last):"]
    job = only_job(write(tmp_path / "log", text(lines)))
    assert (job["state"], job["attempts"], job["repeated_steps"]) == ("COMPLETED", 2, 3)
    assert (job["gpus"], job["median_step_s"], job["flops_per_token"]) == (8, 10, LLAMA_8B_FLOPS)
    assert per_gpu(job) == {
        "productive": 200,
        "startup": 100,
        "restore": 20,
        "checkpoint": 13,
        "eval": 20,
        "lost_work": 30,
        "stall": 84.75,
    }


@pytest.mark.parametrize("layout", ["interleaved", "one after the other", "a file each"])
def test_ranks_that_all_print_are_billed_once_and_the_last_stage_has_the_loss(
    tmp_path, store, layout
):
    ranks = [
        [*titan(rank=rank, loss=loss), titan_line(160, SAVING, rank), titan_line(165, SAVED, rank)]
        for rank, loss in ((0, -1.0), (7, None))
    ]
    if layout == "interleaved":
        ranks = [[line for pair in zip(*ranks, strict=True) for line in pair]]
    elif layout == "one after the other":
        ranks = [ranks[0] + ranks[1]]
    for n, lines in enumerate(ranks):
        write(tmp_path / "in" / str(n) / "stdout.log", text(lines))
    run("import", tmp_path / "in", "--store", store)
    job = only_job("--store", store)
    assert (job["attempts"], job["steps"]) == (1, 10)
    expected = {"productive": 100, "startup": 60, "checkpoint": 5}
    assert {k: round(s) for k, s in per_gpu(job).items() if s > 0.1} == expected
    lowest = run("sql", "SELECT min(loss) FROM steps", "--format", "TSV", "--store", store)
    assert float(lowest.stdout) == made.loss_at(10)


def test_runs_of_a_sweep_that_keep_time_with_one_another_stay_apart(tmp_path):
    for name, loss in (("a", 2.0), ("b", 2.5)):
        write(tmp_path / name, text(titan(loss=loss)))
    assert [job["steps"] for job in report(tmp_path)["jobs"]] == [10, 10]


def test_a_save_between_sparse_lines_is_placed_by_its_time(attempts):
    lines = [*titan(last=20, every=10), titan_line(310, SAVING), titan_line(315, SAVED)]
    (attempt,) = attempts([*lines, titan_line(365, titan_step(30))])
    assert (attempt.saved_steps, attempt.steps["count"].to_list()) == ([25], [1, 9, 10, 10])


@pytest.mark.parametrize(("silent_s", "count"), [(600, 1), (7200, 2)])
def test_a_launch_that_died_silently_is_start_up_only_if_the_next_came_soon(
    attempts, silent_s, count
):
    found = attempts(titan()[:5] + titan(from_s=silent_s))
    assert len(found) == count
    assert found[-1].duration_us == (160 + silent_s * (count == 1)) * 10**6


def test_torchtitan_step_lines_alone_time_the_first_by_its_rate(attempts):
    lines = [titan_line(10 * n, titan_step(n, tps=600 if n > 1 else 200)) for n in range(1, 6)]
    assert seconds(attempts(lines)[0]) == [30, 10, 10, 10, 10]


def test_torchtitan_with_no_timestamps_is_timed_by_its_rate(attempts):
    (attempt,) = attempts([line.partition("INFO - ")[2] for line in titan()])
    assert seconds(attempt) == pytest.approx([10] * 10, rel=1e-3)


@pytest.mark.parametrize(
    ("model", "model_type"),
    [
        ("qwen3 7B-A1B", "qwen3_moe"),
        ("new_kind 1B with NewArgs(dim=64, n_layers=2, n_heads=2, vocab_size=99)", "new_kind"),
    ],
)
def test_torchtitan_never_passes_off_another_architecture_as_dense(attempts, model, model_type):
    settings = attempts(titan(model=model))[0].settings
    assert json.loads(settings["model_config"]) == {"model_type": model_type}


def test_torchtitans_experts(attempts):
    model = (
        "qwen3 30B-A3B with Qwen3ModelArgs(dim=2048, n_layers=48, n_heads=32, n_kv_heads=4, "
        "vocab_size=151936, head_dim=128, hidden_dim=6144, moe_enabled=True, moe_inter_dim=768, "
        "moe_args=MoEArgs(num_experts=128, num_shared_experts=0, top_k=8))"
    )
    config = attempts(titan(model=model))[0].settings["model_config"]
    assert from_hugging_face(config) == find_preset("qwen3-30b-a3b")


def test_what_a_trainer_measured_does_not_keep_its_attempts_apart(tmp_path):
    write(tmp_path / "first", text([*titan(), "srun: error: n1: task 0: Exited"]))
    write(tmp_path / "again", text(titan(from_s=500)).replace("379.50", "371.25"))
    assert only_job(tmp_path)["repeated_steps"] == 10


def test_llmc_keeps_the_steps_before_its_last_whole_save(tmp_path):
    lines = made.llmc(last=8, planned=99)
    lines.insert(-3, "Writing checkpoint at step 5")
    lines.append("Writing checkpoint at step 8")
    lines.append("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-05-01T10:00:00 ***")
    job = only_job(write(tmp_path / "log", text(lines)))
    assert (job["state"], per_gpu(job)) == ("CANCELLED", {"productive": 50, "lost_work": 30})
    assert job["mfu"] == pytest.approx(0.269, rel=0.01)
    assert has_note(job, "no timestamps")


def test_a_launchers_timestamps_date_a_log_that_has_none(attempts):
    lines = [f"{stamp(T0 + 12 * n, '%FT%T.500000000Z')} {x}" for n, x in enumerate(made.llmc())]
    (attempt,) = attempts(lines)
    assert (attempt.is_dated, seconds(attempt)) == (True, [10] + [12] * 9)


def test_nanogpts_timer_holds_its_evaluation_once_and_not_ten_times(tmp_path):
    job = only_job(write(tmp_path / "log", text(made.nanogpt())), "--gpus", 1)
    assert (job["state"], job["steps"], job["tokens_per_s"]) == ("COMPLETED", 31, 1638.4)
    assert per_gpu(job) == {"productive": 310, "startup": 30, "eval": 30}
    assert job["flops_per_token"] == 6 * (12 * 6 * 384**2 + 65 * 384) + 6 * 6 * 384 * 256


def test_nanogpts_defaults_are_not_trusted_against_its_count_of_parameters(attempts):
    settings = attempts(made.nanogpt(parameters="30.00M"))[0].settings
    assert ("model_config" in settings, settings["parameters"]) == (False, "30000000")


def test_maxtext_resumes_and_takes_its_year_from_any_full_date(tmp_path):
    lines = [f"{stamp(T0)}: I tensorflow/core/platform/cpu_feature_guard.cc:210] Built for AVX2"]
    lines += made.maxtext(last=6) + made.maxtext(first=5, from_s=500)
    job = only_job(write(tmp_path / "log", text(lines)))
    assert (job["state"], job["steps"], job["repeated_steps"]) == ("COMPLETED", 12, 2)
    assert (job["flops_per_token"], job["start"][:10]) == (LLAMA_8B_FLOPS, stamp(T0)[:10])
    assert per_gpu(job) == {"productive": 100, "startup": 120.5, "lost_work": 20}


def test_maxtext_with_no_year_is_undated_and_crosses_new_year(attempts):
    new_year = 1_798_761_600
    (attempt,) = attempts(made.maxtext(from_s=new_year - 100 - T0))
    assert (attempt.is_dated, attempt.duration_us) == (False, 160 * 10**6)


@pytest.mark.parametrize(("printed", "name"), [("v6 lite", "TPU v6 lite"), ("v5", "TPU v5p")])
def test_maxtext_names_its_tpu(attempts, printed, name):
    *lines, last = made.maxtext()
    (attempt,) = attempts([*lines, f"TFRT TPU {printed}", last])
    assert attempt.settings["gpu_model"] == name


def test_maxtext_experts_are_not_dense(attempts):
    lines = made.maxtext(decoder_block="mistral", num_experts=8, num_experts_per_tok=2)
    experts = from_hugging_face(attempts(lines)[0].settings["model_config"]).experts
    assert (experts.count, experts.active, experts.width) == (8, 2, 14336)


def test_nemos_rolling_mean_gives_way_to_its_timestamps(tmp_path):
    job = only_job(write(tmp_path / "log", TEXT_SAMPLES["nemo"]), "--gpus", 8)
    assert (job["median_step_s"], job["flops_per_token"]) == (10, LLAMA_8B_FLOPS)
    assert per_gpu(job) == {"productive": 200, "startup": 80}


def test_nemos_progress_bar_with_its_rolling_mean_undone(attempts):
    lines = [f"      {name}: {json.dumps(value)}" for name, value in made.NEMO_CONFIG.items()]
    lines.append("All distributed processes registered. Starting with 16 processes")
    for n, mean_s in enumerate(made.rolling_means()):
        figures = f"reduced_train_loss=3.500, global_step={n:.3f}, train_step_timing in s={mean_s}"
        lines += [
            f"Epoch 0: :  5%|▏   | {n + ahead}/20 [00:47<49:46, {figures}]" for ahead in (1, 2)
        ]
    (attempt,) = attempts(lines)
    assert seconds(attempt) == pytest.approx([60] + [10] * 19)
    assert (from_megatron(attempt.settings), attempt.settings["gpus"]) == (LLAMA_8B, "16")


def test_nemo_2_with_several_hosts_printing_and_a_save(attempts):
    def steps(host, numbers):
        return [
            f"{host}: Training epoch 0, iteration {n}/5 | global_batch_size: 64 | global_step: {n} "
            "| reduced_train_loss: 11.03 | train_step_timing in s: 10 | TFLOPS_per_GPU: 865.7"
            for n in numbers
        ]

    save = "Global Checkpoint Save : Rank: 0 : Iteration: 2 : Start time: 1s : Save duration: 5.0s"
    lines = [*steps(0, range(3)), *steps(1, range(3)), save, *steps(0, range(3, 6))]
    lines.append("Async checkpoint save for step 3 (/c.ckpt) finalized successfully.")
    (attempt,) = attempts([*lines, "`Trainer.fit` stopped: `max_steps=6` reached."])
    assert seconds(attempt) == [10, 10, 10, 15, 10, 10]
    assert (attempt.state, attempt.saved_steps) == ("COMPLETED", [3])
    assert attempt.settings["printed_tflops"] == "865.7"


def bridge_log(*more):
    sizes = {"num_layers": 32, "hidden_size": 4096, "ffn_hidden_size": 14336}
    sizes |= {"num_attention_heads": 32, "num_query_groups": 8, "gated_linear_unit": True}
    lines = [f"  {name}: {value}  (Mcore default: 0)" for name, value in sizes.items()]
    lines += ["  seq_length: 8192", "  vocab_size: 128256", *more]
    lines.append("Starting training loop at iteration 0")
    for line in megatron().lines[-10:]:
        lines += ["Step Time : 10.00s GPU utilization: 337.3MODEL_TFLOP/s/GPU", line]
    return lines


def test_megatron_bridge(attempts):
    (attempt,) = attempts(bridge_log())
    assert (from_megatron(attempt.settings), seconds(attempt)) == (LLAMA_8B, [10] * 10)
    assert (attempt.settings["printed_tflops"], attempt.settings["seq_len"]) == ("337.3", "8192")
    with_experts = attempts(bridge_log("  num_moe_experts: 8  (Mcore default: None)"))
    assert from_megatron(with_experts[0].settings).experts.active == 2
    assert "hidden_size" not in attempts(bridge_log("    hidden_size: 1024"))[0].settings


@pytest.mark.parametrize(
    ("fields", "trainer"),
    [
        ("(ms): 2500.0 | throughput per GPU (TFLOP/s/GPU): 400.5 |", "megatron"),
        ("(ms): 2500.0/2400.0 | compute per GPU (TFLOP/s/GPU): 400.5 (avg 399.0) |", "megatron"),
        ("(s): 2.50 | samples per second: 8.000 | TFLOPs: 400.50 |", "megatron_deepspeed"),
    ],
)
def test_megatrons_labels_old_and_new(attempts, fields, trainer):
    (attempt,) = attempts([f" iteration 1/ 9 | elapsed time per iteration {fields}"])
    assert seconds(attempt) == [2.5]
    assert (attempt.settings["printed_tflops"], attempt.settings["trainer"]) == ("400.5", trainer)


@pytest.mark.parametrize(("skipped", "is_nan"), [(0, True), (1, False)])
def test_megatron_leaves_out_a_loss_that_is_not_a_number(attempts, skipped, is_nan):
    line = (
        " iteration 1/ 9 | elapsed time per iteration (ms): 9.0 | loss scale: 1.0 | grad norm: nan "
        f"| number of skipped iterations: {skipped} | number of nan iterations: 0 |"
    )
    assert math.isnan(attempts([line])[0].steps["loss"][0] or 0) == is_nan


def test_trainer_state_and_those_of_its_checkpoints_are_one_job(tmp_path):
    evaluations = [{"step": n, "eval_runtime": 25} for n in (50, 100)]
    write(tmp_path / "trainer_state.json", made.trainer_state(more=evaluations))
    for step in (30, 100):
        state = made.trainer_state(step, finished=False)
        write(tmp_path / f"checkpoint-{step}" / "trainer_state.json", state)
    job = only_job(tmp_path, "--gpus", 8, "--seq-len", 100)
    assert (job["state"], job["median_step_s"], job["tokens_per_s"]) == ("COMPLETED", 10, 640)
    assert per_gpu(job) == {"productive": 1000, "eval": 50}


def test_a_resumed_runs_runtime_is_not_spread_over_all_its_steps(tmp_path):
    job = only_job(write(tmp_path / "state", made.trainer_state(timed_from=70)), "--gpus", 8)
    assert (job["steps"], job["attempts"], job["median_step_s"]) == (100, 2, 10)
    assert job["gpu_hours"] is None
    assert has_note(job, "up to 70 have no time")


@pytest.mark.parametrize(
    ("train_loss", "step_s"),
    [((500 * 2.0 + 400 * 0.3) / 900, 10), (0.3, None)],
    ids=["a loss that fell after the last entry", "resumed at a step that is not logged"],
)
def test_a_sparse_history_is_timed_whole_or_not_at_all(attempts, train_loss, step_s):
    summary = {"step": 900, "train_runtime": 9000, "train_loss": train_loss}
    state = {"global_step": 900, "log_history": [{"step": 500, "loss": 2.0}, summary]}
    (attempt,) = attempts([json.dumps(state)])
    assert (attempt.last_step, attempt.steps["reported_s"].median()) == (900, step_s)


def test_a_nodes_buffered_output_does_not_stretch_the_next_attempt_back(attempts):
    late = [titan_line(75, "[GC] Performing periodic GC"), titan_line(159.5, "[GC] Again")]
    found = attempts([*titan(), *titan(rank=1)[-4:], *late, *titan(11, 20, from_s=200)])
    assert [attempt.duration_us / 1e6 for attempt in found] == [160, 160]


def test_a_rank_whose_opening_line_comes_late_starts_no_attempt(attempts):
    late = titan_line(69.5, "Training starts at step 1", rank=3)
    assert len(attempts([*titan(last=1), late, titan_line(80, titan_step(2))])) == 1


def test_a_runtime_in_every_entry_is_a_clock_that_restarts_on_a_resume(attempts):
    history = [
        {"step": step, "loss": 2.0, "train_runtime": runtime_s, "num_input_tokens_seen": step * 50}
        for step, runtime_s in ((10, 130), (20, 230), (30, 120), (40, 220))
    ]
    found = attempts([json.dumps({"global_step": 40, "log_history": history})])
    assert [seconds(attempt) for attempt in found] == [[130, 100], [120, 100]]
    assert found[1].steps["tokens"].to_list() == [500, 500]


def test_tensorboard_alone_and_cut_short(tmp_path):
    (tmp_path / "events").write_bytes(made.megatron_events()[:-9])
    result = report(tmp_path)
    (job,) = result["jobs"]
    assert per_gpu(job) == {"productive": 100, "startup": 60}
    assert job["flops_per_token"] == LLAMA_8B_FLOPS
    assert "cut short" in result["inputs"][0]["warnings"][0]


def test_tensorboard_with_no_loss_names_what_it_holds(tmp_path):
    (tmp_path / "events").write_bytes(made.events([(1, 1, "reward", 1.0)]))
    assert "no training loss is among its scalars ('reward')" in run("report", tmp_path).stderr


@pytest.mark.parametrize(
    ("events", "steps"),
    [
        ({"from_s": -7200}, [10]),
        ({"last": 30}, [30]),
        ({"from_s": 5000, "each_s": 11}, [10, 10]),
    ],
    ids=["log in local time", "log cut short", "another run"],
)
def test_tensorboard_beside_its_text_log_is_billed_once(tmp_path, events, steps):
    megatron().write(tmp_path / "run.log")
    (tmp_path / "events").write_bytes(made.megatron_events(**events))
    assert [job["steps"] for job in report(tmp_path)["jobs"]] == steps


def test_tensorboard_times_the_run_of_a_trainer_state(tmp_path):
    write(tmp_path / "trainer_state.json", made.trainer_state())
    points = [(30.5 + 10 * n, n, "train/loss", made.loss_at(n)) for n in range(10, 101, 10)]
    points.append((1031.5, 100, "train/train_loss", 3.1))
    (tmp_path / "events").write_bytes(made.events(points))
    job = only_job(tmp_path, "--gpus", 1, "--seq-len", 100)
    assert (job["state"], job["tokens_per_s"]) == ("COMPLETED", 640)
    assert per_gpu(job) == {"productive": 1000, "startup": 30.5, "teardown": 1}
