import json
import random
import statistics

import pytest

from flopledger.analytics.comparison.noise import difference

from samples import megatron, mllog, mllog_line
from support import DATA, event, expected, needs_data, run, write, write_events


def compared(*arguments, status=0):
    result = run("compare", "--json", *arguments)
    assert result.exit_code == status, result.stderr
    return json.loads(result.stdout)


def job(name, times_s, gpus=8, tokens=100_000, **labels):
    events, now_s = [event("start", 0, name, gpus=gpus, gpu_model="H100", **labels)], 100
    for n, step_s in enumerate(times_s, 1):
        now_s += step_s
        events.append(event("step", now_s, name, step=n, duration_s=step_s, tokens=tokens))
    return [*events, event("end", now_s, name, state="COMPLETED")]


def jittered(step_s, seed, count=60):
    chance = random.Random(seed)
    return [round(chance.gauss(step_s, step_s * 0.02), 4) for _ in range(count)]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    jobs = [
        job("base", [40, 9, *[2] * 50]),
        job("same", [5, *jittered(2, 1)]),
        job("slow", jittered(2.2, 2)),
        job("stutter", [2, 2, 2, 2, 4] * 20),
        job("big-batch", [4] * 50, tokens=200_000),
        job("wide", [2.5] * 50, gpus=32, tokens=400_000),
        job("wide-fp8", [2] * 50, gpus=32, precision="fp8", model="llama3.1-70b"),
        job("no-steps", []),
        *(job(f"a-{n}", [s] * 20) for n, s in enumerate((1.8, 2.0, 2.2))),
        *(job(f"b-{n}", [s] * 20) for n, s in enumerate((1.9, 2.1, 2.3))),
    ]
    for one in jobs:
        one[0] = {"model": "llama3.1-8b", "seq_len": 2048} | one[0]
    table = write_events(folder / "events.jsonl", [e for one in jobs for e in one])
    assert run("import", table, "--price", 3, "--store", folder / "store").exit_code == 0
    return "--store", folder / "store"


def test_figures_leave_out_the_warm_up_but_the_bill_does_not(stored):
    base, _ = compared("base", "same", *stored)["sets"]
    assert (base["steps"], base["median_step_s"], base["p90_step_s"]) == (50, 2, 2)
    assert base["cost_per_billion_tokens"] == pytest.approx(3 * 8 * 2 / 3600 * 1e4)
    assert base["billed_cost_per_billion_tokens"] == pytest.approx(3 * 8 * 249 / 3600 * 1e4 / 52)
    assert base["goodput"] == pytest.approx(104 / 249)


def test_verdicts(stored):
    sets = compared("base", "same", "slow", "stutter", "big-batch", *stored)["sets"]
    assert [(s["change"]["verdict"], s["change"]["ratio"]) for s in sets[1:]] == [
        ("within_noise", pytest.approx(0, abs=0.01)),
        ("slower", pytest.approx(0.1, abs=0.01)),
        ("slower", pytest.approx(0.2)),
        ("within_noise", 0),
    ]


def test_sets_of_runs_are_judged_by_how_their_runs_differ(stored):
    _, other = compared("a-*", "b-0,b-1,b-2", "--threshold", 1, *stored)["sets"]
    assert (other["runs"], other["change"]["ratio"]) == (3, pytest.approx(0.05))
    assert (other["change"]["verdict"], other["change"]["noise_from"]) == ("within_noise", "runs")


@pytest.mark.parametrize(
    ("names", "threshold", "status"),
    [("base slow", "5%", 1), ("base slow", 15, 0), ("slow base", 5, 0), ("base no-steps", 5, 1)],
)
def test_the_threshold_fails_a_regression_and_what_cannot_be_checked(
    stored, names, threshold, status
):
    result = run("compare", *names.split(), "--threshold", threshold, *stored)
    assert result.exit_code == status
    assert ("REGRESSION" in result.stdout) == (status == 1 and "slow" in names)


def test_scaling_efficiency_is_from_the_smallest_size_of_the_same_work(stored):
    document = compared("wide", "base", "wide-fp8", *stored)
    assert [one["scaling_efficiency"] for one in document["sets"]] == [0.8, 1, None]
    for part in ("in model", "in precision", "in scale"):
        assert any(part in warning for warning in document["warnings"]), part


def test_flags_act_on_stored_jobs(stored):
    plain, cheap = (compared("base", "slow", *stored, *f)["sets"][0] for f in ([], ["--price", 1]))
    assert cheap["cost_per_billion_tokens"] == pytest.approx(plain["cost_per_billion_tokens"] / 3)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["base", "typo"], 1, "'typo' is neither a file nor a job"),
        (["base"], 2, "nothing to compare"),
        (["base", "slow", "--threshold", "nan"], 2, "not a percentage"),
    ],
)
def test_a_wrong_call_says_why(stored, arguments, status, cause):
    result = run("compare", *arguments, *stored)
    assert (result.exit_code, cause in result.stderr) == (status, True)


def test_two_logs_of_one_folder_are_two_runs_and_not_a_restart(tmp_path):
    logs = [
        write(tmp_path / f"{name}.log", "\n".join(megatron(from_s=at).lines))
        for name, at in (("a", 0), ("b", 1000))
    ]
    one, other = compared(*logs)["sets"]
    assert (one["name"], other["name"], other["change"]["ratio"]) == ("a.log", "b.log", 0)
    assert one["goodput"] == other["goodput"] > 0


def test_equal_runs_are_seldom_told_apart_and_a_real_change_nearly_always():
    def share_told_apart(step_s):
        pairs = [([jittered(2, n)], [jittered(step_s, -n)]) for n in range(1, 201)]
        return statistics.fmean(
            not difference(*pair, statistics.median).is_within_noise for pair in pairs
        )

    assert share_told_apart(2) < 0.05
    assert share_told_apart(2.06) > 0.95


@pytest.mark.parametrize(
    ("statuses", "score_s"),
    [("ok ok ok", 1.5 * 35), ("no ok ok", 1.5 * 45), ("no no ok", None), ("ok ok", None)],
)
def test_the_mlperf_score(tmp_path, statuses, score_s):
    for n, status in enumerate(statuses.split()):
        log = mllog(from_s=1000 * n).replace("llama31_8b", "llama31_405b").splitlines(True)[:-1]
        status = "success" if status == "ok" else "aborted"
        stop = mllog_line("run_stop", 1000 * n + 75 + 10 * n, status=status)
        write(tmp_path / f"result_{n}.txt", "".join([*log, stop]))
    write(tmp_path / "scaling.json", '{"scaling_factor": 1.5}')
    (one,) = compared(tmp_path)["sets"]
    assert one["mlperf"]["score_min"] == (score_s and pytest.approx(score_s / 60))
    assert (one["mlperf"]["note"] is None) == (score_s is not None)
    assert one["mlperf"]["billed_min"] * 60 == pytest.approx(70 + 5 * len(statuses.split()))


@needs_data
def test_coreweaves_scores_and_scaling_efficiency():
    folders = [f"v5.0_coreweave_405b_{gpus}xGB200" for gpus in (2496, 1024, 512)]
    sets = compared(*(DATA / "training" / "mlperf" / folder for folder in folders))["sets"]
    assert [round(one["mlperf"]["score_min"], 2) for one in sets] == [27.33, 62.07, 121.09]
    assert all(one["mlperf"]["billed_min"] > one["mlperf"]["olympic_mean_min"] for one in sets)
    known = expected("training")
    known = known.get("files", known)
    rates = [
        statistics.fmean(
            known[f"mlperf/{folder}/result_{n}.txt.gz"]["tflops_per_gpu_at_median"]
            for n in range(3)
        )
        for folder in folders
    ]
    efficiencies = [one["scaling_efficiency"] for one in sets]
    assert efficiencies == pytest.approx([rate / rates[-1] for rate in rates], abs=0.002)
