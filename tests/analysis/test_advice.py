"""Each kind of advice on a planted fault, and its silence on the healthy twin."""

import random
from itertools import product

import pytest
from in_memory import found, job_from, run_of, series_of
from tensorboardX import SummaryWriter
from tensorboardX.proto.summary_pb2 import Summary

from flopledger.analytics.assembly.model import Attempt, Authority, Job
from flopledger.analytics.findings import Finding
from flopledger.analytics.job import STAGES, analyse_job
from flopledger.analytics.job_telemetry import JobTelemetry
from flopledger.core.options import Options
from flopledger.simulator.formats.megatron_log import MegatronLog

from support import T0, event, only_job, per_gpu, steps

HOUR = 3600


def saving_every(count, failures):
    """Steps and saves of a minute, and a failure every 119 steps."""
    events, at_s, saved = [], 0, 0
    for attempt in range(failures + 1):
        events.append(event("start", at_s, gpus=8))
        for step in range(saved + 1, saved + 120):
            events.append(event("step", at_s := at_s + 60, step=step, duration_s=60))
            if step % count == 0:
                events.append(event("checkpoint", at_s := at_s + 60, duration_s=60, step=step))
                saved = step
        events.append(event("end", at_s, state="NODE_FAIL" if attempt < failures else "COMPLETED"))
    return job_from(events)


@pytest.mark.parametrize(("count", "failures", "words"), [(60, 5, "seldom"), (2, 0, "often")])
def test_a_poor_checkpoint_interval_is_priced_within_what_it_spent(count, failures, words):
    job = saving_every(count, failures)
    (finding,) = job["findings"]
    best_min = (2 * job["gpu_hours"] / 8 * 60 / max(failures, 1)) ** 0.5
    assert f"too {words}" in finding["summary"]
    assert f"every {best_min:.0f} min" in finding["action"]
    spent = (job["ledger"]["checkpoint"] + job["ledger"]["lost_work"]) / HOUR
    assert spent / 4 < finding["cost_gpu_hours"] < spent


@pytest.mark.parametrize(("count", "failures"), [(17, 5), (50, 0)])
def test_a_sound_checkpoint_interval(count, failures):
    assert saving_every(count, failures)["findings"] == []


def waiting(seconds, first=1):
    waits = [event("data_wait", n * 10 - 5, duration_s=seconds) for n in range(first, 41)]
    return [event("start", 0, gpus=2), *steps(1, 40, 0), *waits, event("end", 400)]


def test_waits_for_data():
    (finding,) = job_from(waiting(3, first=21))["findings"]
    assert (finding["kind"], finding["ranks"]) == ("data_stall", [])
    assert finding["cost_gpu_hours"] == pytest.approx(2 * 60 / HOUR)
    assert "from step 21" in finding["evidence"][0]
    assert job_from(waiting(0.1))["findings"] == []


@pytest.mark.parametrize(("waited_s", "kinds"), [(2, ["data_stall"]), (0.01, [])])
def test_megatrons_timer_of_the_data_loader(waited_s, kinds):
    log = MegatronLog(batch=8, last_step=20)
    log.launch(T0, 8)
    for step in range(1, 21):
        log.step(step, T0 + 10 * step, 10)
        log.timer("batch-generator", waited_s)
    job = job_from(logs={"a.out": log.lines})
    assert per_gpu(job)["data_wait"] == pytest.approx(20 * waited_s)
    assert [finding["kind"] for finding in job["findings"]] == kinds
    assert job["median_step_s"] == 10


def test_a_data_stall_that_collectives_show_too_is_said_once(monkeypatch):
    def inferred(case):
        case.findings.append(Finding("data_stall", "Inferred.", "", 0.6, evidence=["All wait."]))

    monkeypatch.setattr("flopledger.analytics.job.STAGES", (inferred, *STAGES))
    (finding,) = job_from(waiting(3))["findings"]
    assert (finding["confidence"], finding["evidence"][-1]) == (0.9, "All wait.")


def idle_findings(is_idle, every_s=30, unsampled=(), authority=Authority.SCHEDULER):
    """Four GPUs for an hour, known from their counters."""
    samples = [
        {"gpu": f"g{gpu}", "time": (T0 + s) * 10**6, "util": 0.0 if is_idle(gpu, s) else 0.9}
        for gpu in range(4)
        for s in range(0, HOUR + 1, every_s)
        if s not in unsampled
    ]
    held = Attempt(T0 * 10**6, (T0 + HOUR) * 10**6, authority, allocated_gpus=4)
    job = Job("j", [held], is_scheduled=True)
    findings = analyse_job(job, JobTelemetry(series=series_of(job, samples)), Options()).findings
    return [(f.kind, f.summary[:6], f.cost_gpu_hours) for f in findings]


def test_idle_gpus():
    assert idle_findings(lambda gpu, s: gpu == 3) == [("idle_gpus", "1 of t", 1)]
    assert idle_findings(lambda gpu, s: s >= 2700) == [("idle_gpus", "4 of t", 1)]


def test_start_up_and_short_pauses_are_not_idle_gpus():
    assert idle_findings(lambda gpu, s: s < 600 or s % 900 < 90) == []


def test_one_rare_sample_is_not_idle_gpus():
    assert idle_findings(lambda gpu, s: s == 0, every_s=1800) == []


def test_a_long_break_in_the_samples_is_a_finding_with_no_price():
    def found_in(unsampled, **more):
        return idle_findings(lambda gpu, s: False, unsampled=unsampled, **more)

    assert found_in(range(1200, 2100)) == [("telemetry_gap", "The sa", None)]
    assert found_in(range(1200, 1400)) == []
    assert found_in(range(1200, 2100), authority=Authority.EVIDENCE) == []


def with_losses(losses):
    return [step | {"loss": x} for step, x in zip(steps(1, len(losses), 0), losses, strict=True)]


def test_a_divergence_names_its_step_and_the_checkpoint_before():
    saves = [event("checkpoint", 10 * step, step=step) for step in (4, 8)]
    job = run_of(*with_losses([2] * 5 + ["nan"] * 5), *saves, end_s=100, state="NODE_FAIL")
    (finding,) = found(job, "diverged")
    assert "from step 6 on" in finding["summary"]
    assert "checkpoint of step 4" in finding["action"]
    assert finding["cost_gpu_hours"] == pytest.approx(2 * 50 / HOUR)
    assert (job["charged"]["user"], job["charged"]["provider"]) == (100, 0)


@pytest.mark.parametrize("losses", [[2, "nan", "inf", 2, 2], [2, 2, 2, 2, "nan"]])
def test_a_passing_or_a_first_nan_is_no_divergence(losses):
    assert run_of(*with_losses(losses))["findings"] == []


def paced(factor_of, seed=0, tokens_of=lambda step: 1000, every=1):
    noise, events, at_s = random.Random(seed), [], 0
    for step in range(1, 301):
        at_s += 2 * factor_of(step) * noise.lognormvariate(0, 0.03)
        events.append(event("step", at_s, step=step, tokens=tokens_of(step)))
    return run_of(*events[every - 1 :: every], end_s=at_s)["findings"]


@pytest.mark.parametrize(("onset", "every"), [(41, 1), (200, 1), (294, 1), (151, 10)])
def test_a_slowdown_gives_the_step_at_which_it_began(onset, every):
    (finding,) = paced(lambda step: 1.3 if step >= onset else 1, every=every)
    assert finding["summary"].endswith(f"slower since step {onset}.")
    assert finding["slowdown"] == pytest.approx(1.3, rel=0.03)
    assert finding["cost_gpu_hours"] == pytest.approx((301 - onset) * 0.6 * 2 / HOUR, rel=0.15)


def test_a_slowdown_that_passed():
    (finding,) = paced(lambda step: 1.5 if 120 <= step <= 160 else 1)
    assert finding["summary"].endswith("from step 120 to 160.")


@pytest.mark.parametrize(
    "twin",
    [
        *({"factor_of": lambda step: 1, "seed": seed} for seed in range(3)),
        {"factor_of": lambda step: 3 if step % 25 == 0 else 1},
        {"factor_of": lambda step: 1 if step > 100 else 1.4},
        {"factor_of": lambda step: 1 + step // 100, "tokens_of": lambda step: 1 + step // 100},
    ],
    ids=["noise", "noise", "noise", "spikes", "a speed-up", "a batch ramp"],
)
def test_no_slowdown(twin):
    assert paced(**twin) == []


@pytest.mark.parametrize(
    "scalars",
    [
        {"lm loss": 2, "iteration-time": 10, "batch-generator-time": 2},
        {
            "loss_metrics/global_avg_loss": 2,
            "time_metrics/end_to_end(s)": 10,
            "time_metrics/data_loading(%)": 20,
        },
    ],
    ids=["megatron", "torchtitan"],
)
def test_the_data_loaders_timer_in_tensorboard(tmp_path, scalars):
    with SummaryWriter(str(tmp_path)) as writer:
        for step, (tag, value) in product(range(1, 11), scalars.items()):
            # add_scalar would rewrite the spaces and brackets in a tag.
            summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
            writer.file_writer.add_summary(summary, step, T0 + 10 * step)
    job = only_job(tmp_path, "--gpus", 1)
    assert (per_gpu(job)["data_wait"], len(found(job, "data_stall"))) == (20, 1)
