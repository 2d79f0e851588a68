"""The simulated steps, held against what is known of real collectives and pipelines."""

import sys
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from flopledger.simulator import noise
from flopledger.simulator.cluster import GB200, H100
from flopledger.simulator.faults import SLOWING, Fault
from flopledger.simulator.job import Job
from flopledger.simulator.layout import Layout
from flopledger.simulator.lifecycle import simulate
from flopledger.simulator.scenarios import LAYOUTS, scenario
from flopledger.simulator.truth import truth_of

from support import DATA, ROOT, needs_data

COLLECTIVE = ("role", "group", "op", "seq")


def operations(job):
    return pl.concat(simulate(job).attempts[0].operations())


def quiet(layout, *faults, **more):
    return Job(layout, steps=2, faults=faults, noise=0, **more)


def step_s(job):
    return simulate(job).attempts[0].launch.seconds()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_operations_are_numbered_without_gaps_and_every_send_is_received(layout):
    # More steps than one batch holds.
    done = operations(scenario(1, 16, layout=layout, steps=66))
    collectives, messages = done.filter(peer=-1), done.filter(pl.col("peer") >= 0)
    counters = pl.concat(
        frame.sort("order").group_by("rank", "role", *keys).agg("seq").select("seq")
        for frame, keys in ((collectives, ["op"]), (messages, []))
    )
    assert all(numbers == list(range(len(numbers))) for numbers in counters["seq"].to_list())
    ends = collectives.group_by(COLLECTIVE).agg(ends=pl.col("end_s").n_unique())
    assert ends["ends"].max() == 1
    sent, received = (
        messages.filter(op=op).select("role", "group", *sides, "end_s", "size_bytes").rows()
        for op, sides in (("Send", ("place", "peer")), ("Recv", ("peer", "place")))
    )
    assert sorted(sent) == sorted(received)


@pytest.mark.parametrize(("stages", "microbatches"), [(4, 2), (4, 12), (2, 1)])
def test_a_pipeline_has_the_textbook_bubble(stages, microbatches):
    job = quiet(Layout(pipeline=stages, data=1, microbatches=microbatches), step_s=100)
    one_s = job.microbatch_size * job.sequence_s
    assert step_s(job) / one_s == pytest.approx(microbatches + stages - 1, rel=0.01)


def test_a_large_all_reduce_runs_at_the_bandwidth_of_the_nics():
    done = operations(quiet(Layout(data=32, sharding="ddp", blocks=1)))
    bucket = done.sort("size_bytes").row(-1, named=True)
    bus_bytes_s = bucket["size_bytes"] * 2 * 31 / 32 / bucket["duration_s"]
    assert bus_bytes_s == pytest.approx(8 * H100.nic_bytes_s, rel=0.01)


def test_a_slow_rank_waits_least_and_a_slow_link_delays_even_the_last_to_arrive():
    def scatters_s(*faults):
        done = operations(quiet(Layout(tensor=8, data=4), *faults))
        own = done.filter(role="data", op="ReduceScatter", group=3, seq=0)
        return dict(own.select("rank", "duration_s").iter_rows())

    healthy_s = scatters_s()[11]
    slow_rank_s = scatters_s(Fault("slow_rank", 0.2, rank=11))
    assert slow_rank_s.pop(11) == pytest.approx(healthy_s)
    assert min(slow_rank_s.values()) > 3 * healthy_s
    slow_link_s = scatters_s(Fault("slow_link", 3, rank=11))
    assert list(slow_link_s.values()) == pytest.approx([4 * healthy_s] * 4, rel=0.01)


def test_fsdp_hides_most_of_its_traffic_behind_compute():
    job = quiet(Layout(data=16, sharding="fsdp", microbatches=1, blocks=8))
    traffic_s = operations(job).filter(rank=0)["duration_s"].sum() / job.steps
    assert 0 < step_s(job)[0] - job.compute_step_s < traffic_s / 2


def test_a_wide_tensor_group_is_fast_only_within_an_nvlink_domain():
    def bytes_s(hardware):
        done = operations(quiet(Layout(tensor=16, data=1), hardware=hardware)).filter(role="tensor")
        return (done["size_bytes"] * 2 * 15 / 16 / done["duration_s"]).max()

    assert bytes_s(GB200) == pytest.approx(GB200.nvlink_bytes_s, rel=0.01)
    narrow = replace(GB200, hosts_per_domain=1)
    assert bytes_s(narrow) == pytest.approx(4 * GB200.nic_bytes_s, rel=0.01)


@pytest.mark.parametrize("kind", SLOWING)
def test_the_true_slowdown_is_against_the_same_job_without_the_fault(kind):
    job = scenario(3, 32, kind)
    ratio = step_s(job).sum() / step_s(replace(job, faults=())).sum()
    truth = truth_of(simulate(job))
    assert ratio > 1
    assert (truth.slowdown, truth.incidents[0].slowdown) == pytest.approx((ratio, ratio))


@pytest.mark.parametrize("traced", [None, ()])
def test_a_fault_changes_only_its_own_steps(traced):
    job = Job(steps=200, faults=(Fault("slow_rank", 0.5, step=51, last_step=120),), traced=traced)
    launch = simulate(job).attempts[0].launch
    slower = launch.seconds() / launch.seconds(without=lambda planted: True)
    assert np.flatnonzero(slower != 1).tolist() == list(range(50, 120))
    assert slower[50:120].mean() == pytest.approx(1.47, abs=0.03)


def test_a_slow_gpu_stays_in_its_host_and_pauses_follow_the_rank():
    faults = Fault("slow_rank", rank=12), Fault("pauses", rank=12), Fault("gpu_fault", 1, 0, step=9)
    found = truth_of(simulate(Job(Layout(data=24), faults=faults))).incidents
    assert {one.kind: (one.ranks, one.hosts) for one in found if one.attempt == 2} == {
        "slow_rank": ([4], ["gpu-02"]),
        "pauses": ([12], ["gpu-03"]),
    }


@needs_data
def test_the_noise_is_what_the_real_traces_show(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["", str(DATA / "stragglers" / "whatif")])
    __import__("trace_noise").main()
    measured = [line.partition("  #")[0] for line in capsys.readouterr().out.splitlines()]
    source = (ROOT / "simulator" / "noise.py").read_text()
    assert len(measured) == sum(isinstance(one, noise.Spread) for one in vars(noise).values())
    assert [line for line in measured if line.replace("-0.00", "0.00") not in source] == []
