"""What goes with a verdict: places, restarts, GPU telemetry and the heat map."""

from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from in_memory import series_of

from flopledger.analytics.assembly.model import STEP_ROWS, Attempt, Job, Phase
from flopledger.analytics.findings import Finding
from flopledger.analytics.stragglers import heat
from flopledger.analytics.stragglers.attribution import Attribution
from flopledger.analytics.stragglers.causes import Cause
from flopledger.analytics.stragglers.restarts import weigh_restart
from flopledger.analytics.stragglers.robust import median_of_others
from flopledger.analytics.stragglers.wording import findings_of
from flopledger.core.facts import COLLECTIVES
from flopledger.core.place_facts import PLACE_FACTS
from flopledger.core.places import Places
from flopledger.core.results import Entry

from storeless import says
from support import T0
from toy_ranks import Layout, Ranks, analysed, host_of, judge_operations, kinds, records


def operations(layout, slow=(), steps=20, start_s=T0, seed=1, before_step=None):
    ranks = Ranks(layout, start_s, 1.0, seed)
    ranks.work = lambda rank: 1.3 if rank in slow else 1
    for step in range(steps):
        if before_step:
            before_step(ranks, step)
        ranks.step()
    return ranks.operations


def restarted(first, second, hosts):
    later = operations(Layout(1, 16), second, start_s=T0 + 500, seed=2)
    launches = records(operations(Layout(1, 16), first)), records(later, hosts=hosts)
    return analysed({COLLECTIVES: pl.concat(launches)})["findings"]


def test_slowness_that_follows_the_host():
    findings = restarted([1], [9], lambda rank: host_of((rank + 8) % 16))
    assert [f["hosts"] for f in findings] == [["gpu-01"]] * 2
    assert all(says(f, "followed the host") for f in findings)


def test_slowness_that_follows_the_rank_drains_no_host():
    findings = restarted([1], [1], lambda rank: host_of(rank + 16))
    assert [(f["ranks"], f["hosts"]) for f in findings] == [([1], [])] * 2
    assert all(f["action"].startswith("Drain nothing") for f in findings)


@pytest.mark.parametrize(("slow", "findings"), [(range(16), 1), (range(8, 24), 2)])
def test_slow_hosts_are_one_finding_where_they_fill_a_rack(slow, findings):
    hosts = [(host_of(8 * n), f"r{n // 2}") for n in range(5)]
    rows = [{"kind": "machine", "name": host, "host": host, "rack": rack} for host, rack in hosts]
    job = Job("j", places=Places(PLACE_FACTS.from_rows(rows)))
    found = judge_operations(operations(Layout(1, 40), slow, steps=10), job)["findings"]
    assert sorted(rank for f in found for rank in f["ranks"]) == list(slow)
    assert (len(found), "rack r0: check" in found[0]["action"]) == (findings, findings == 1)


@pytest.mark.parametrize(("slow", "hosts"), [([0, 2], [["a", "b"]]), ([0, 1], [["a"], ["a"]])])
def test_unpriced_ranks_point_to_a_rack_only_from_several_of_its_hosts(slow, hosts):
    rows = [{"kind": "machine", "name": host, "host": host, "rack": "r0"} for host in "ab"]
    processes = pl.DataFrame({"host": ["a", "a", "b"], "rank": [0, 1, 2]}).with_columns(
        pid="rank", gpu_index="rank", is_seat_assumed=False
    )
    causes = [Cause("slow_rank", 0.6, 0, 1, [proc], what="slow") for proc in slow]
    priced = findings_of(
        Attribution(processes, causes=causes), Places(PLACE_FACTS.from_rows(rows)), 3
    )
    assert [one.finding.hosts for one in priced] == hosts
    assert all(one.finding.cost_gpu_hours is None for one in priced)
    assert ("rack r0: check" in priced[0].finding.action) == (len(hosts) == 1)


@pytest.mark.parametrize("slow", [[2], []])
def test_a_low_clock_supports_a_verdict_and_starts_none(slow):
    samples = [
        {"gpu": f"GPU-{n}", "time": (T0 + s) * 10**6, "sm_clock_mhz": 1400 if n == 2 else 1980}
        for n in range(8)
        for s in range(20)
    ]
    facts = {COLLECTIVES: records(operations(Layout(1, 8), slow))}
    seats = [
        {"kind": "gpu", "name": f"GPU-{n}", "host": "gpu-01", "gpu_index": n} for n in range(8)
    ]
    job = Job("j", places=Places(PLACE_FACTS.from_rows(seats)))
    findings = analysed(facts, job, series_of(job, samples))["findings"]
    assert [(f["gpus"], says(f, "1,400 MHz against 1,980")) for f in findings] == [
        (["GPU-2"], True)
    ] * len(slow)


@pytest.mark.parametrize(("remaining_s", "pays"), [(4000, True), (2000, False), (None, None)])
def test_a_restart_pays_when_enough_is_left(remaining_s, pays):
    finding = Finding("slow_rank", "", "", 0.9, slowdown=1.25)
    weigh_restart(finding, 600, remaining_s)
    assert (finding.restart_pays, finding.restart_pays_after_s) == (pays, pytest.approx(3000))


@pytest.mark.parametrize("slowdown", [1.25, None])
def test_only_a_restart_that_was_weighed_assumes_a_checkpoint(slowdown):
    finding = Finding("slow_rank", "", "", 0.9, slowdown=slowdown, evidence=["It is slow."])
    weigh_restart(finding, 600, None, has_saved=False)
    assert finding.evidence[0] == "It is slow."
    assert finding.evidence[-1].endswith("a checkpoint is saved first.") == bool(slowdown)


@pytest.mark.parametrize("is_known", [True, False])
def test_pauses_at_known_checkpoints_blame_nobody(is_known):
    saves = []

    def save(ranks, step):
        if step in (3, 7, 12, 18):
            saves.append(Phase(Entry.CHECKPOINT, *(round((ranks.now_s + s) * 1e6) for s in (0, 2))))
            ranks.pause(2, [5])

    ops = operations(Layout(1, 8), before_step=save)
    attempt = Attempt(T0 * 10**6, (T0 + 40) * 10**6, phases=saves * is_known)
    assert kinds(judge_operations(ops, Job("j", [attempt]))) == [("pauses", [5])] * (not is_known)


def test_sampled_windows_stand_for_the_time_between_them():
    ops = operations(Layout(2, 4), [3], steps=200)
    whole, sampled = (
        judge_operations(op for op in ops if (op.end_s - T0) % 50 < kept_s) for kept_s in (50, 7)
    )
    assert kinds(sampled) == [("slow_rank", [3])]
    rates = [job["findings"][0]["lost_gpu_hours_per_hour"] for job in (whole, sampled)]
    assert rates[1] == pytest.approx(rates[0], rel=0.05)
    assert sampled["median_step_s"] == pytest.approx(whole["median_step_s"], rel=0.02)


def test_the_heat_map_has_each_ranks_groups_work_and_wait(monkeypatch):
    monkeypatch.setattr(heat, "MAX_ROWS", 100)
    layout = Layout(2, 4, 3)
    cells = judge_operations(operations(layout, [11]))["rank_work"]
    assert len(cells) == 4 * layout.ranks
    columns = ("stage", "replica", "tensor_group", "work_ratio", "wait_share", "is_blamed")
    ranks = cells.group_by("rank").agg(pl.col(columns).mean()).sort("rank")
    assert ranks.select(columns[:3]).rows() == [
        (layout.stage_of(rank), layout.replica_of(rank), rank // 2) for rank in range(24)
    ]
    assert ranks["work_ratio"].to_list() == pytest.approx([1] * 11 + [1.3] + [1] * 12, abs=0.02)
    assert (ranks["wait_share"].arg_min(), ranks["is_blamed"].arg_max()) == (11, 11)


def test_the_order_of_records_does_not_matter():
    rows = records(operations(Layout(2, 4, 3), [11], steps=10), lost_share=0.1)
    one, other = (analysed({COLLECTIVES: r}) for r in (rows, rows.sample(fraction=1, shuffle=True)))
    assert one["findings"] == other["findings"] != []


def test_the_median_of_the_others():
    values = np.random.default_rng(1).integers(0, 5, (50, 6)).astype(float)
    values[::3, 0] = np.nan
    slowly = [[np.nanmedian(np.delete(row, at)) for at in range(1, 6)] for row in values]
    assert median_of_others(values)[:, 1:].tolist() == slowly


@pytest.mark.parametrize(("total_steps", "pays"), [(5000, True), (50, False)])
def test_a_running_job_is_told_whether_to_restart(total_steps, pays):
    ops = operations(Layout(1, 8), [3])
    ends_us = sorted({round(op.end_s * 1e6) for op in ops if op.size_bytes == 4})
    rows = [
        {"step": n, "count": 1, "start_us": start_us, "end_us": end_us}
        for n, (start_us, end_us) in enumerate(pairwise([T0 * 10**6, *ends_us]), 1)
    ]
    attempt = Attempt((T0 - 100) * 10**6, ends_us[-1], state="RUNNING", is_watched=True)
    attempt.steps, attempt.settings = STEP_ROWS.from_rows(rows), {"total_steps": str(total_steps)}
    (finding,) = judge_operations(ops, Job("j", [attempt]))["findings"]
    assert finding["restart_pays"] is pays
    assert finding["restart_pays_after_s"] == pytest.approx(100 / (0.3 / 1.36), rel=0.05)
