"""Whatever reaches a shelved job, the views end as one whole analysis of the store would."""

import os
import random
import time
from datetime import UTC, datetime
from functools import partial

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from flopledger.analytics.assembly import fingerprint
from flopledger.analytics.stages import summary
from flopledger.app.analysis import redoing, shelf, shelf_map
from flopledger.app.analysis.analyst import Analyst, analyse_all
from flopledger.app.analysis.redoing import Pace
from flopledger.core.facts import STREAMS
from flopledger.core.options import ANNOTATION, Options
from flopledger.core.results import ATTEMPTS, FINDINGS, JOBS, LEDGER, LEDGER_PERIODS
from flopledger.ingest.formats import FORMATS
from flopledger.ingest.importer import import_paths
from flopledger.ingest.otlp.committer import Committer
from flopledger.ingest.otlp.logs import read_logs
from flopledger.ingest.otlp.metrics import read_metrics
from flopledger.sql import inventory, publishing
from flopledger.sql.store import open_store
from flopledger.sql.views import current_among

from live import attributes, events_request, line_records, logs_request, metrics_request, point
from samples import inspector_line, megatron
from sdk_records import Launch
from support import T0, event, write

pytestmark = pytest.mark.system

HEADER = "JobID|JobIDRaw|State|Start|End|NodeList|AllocTRES|Comment\n"
XID = "NVRM: Xid (PCI:0000:9b:00): 79, pid=1, GPU has fallen off the bus."
VIEWS = (JOBS, ATTEMPTS, LEDGER, LEDGER_PERIODS, FINDINGS)


def stamp(at_s, form="%FT%T"):
    return datetime.fromtimestamp(T0 + at_s, UTC).strftime(form)


def record(job, host, from_s, raw_id=None, state="FAILED", comment=""):
    times = f"{stamp(from_s)}|{stamp(from_s + 200)}"
    return f"{job}|{raw_id or job}|{state}|{times}|{host}|gres/gpu=8|{comment}\n"


def slot_s(number):
    return number * 20_000


class Site:
    """Jobs 1000 to 1011 are in a file, and 2000 to 2003 were told by the agent."""

    def __init__(self, store, folder):
        self.store, self.folder, self.analyst = store, folder, Analyst(store)
        self.committer = Committer(store)
        records = [record(1000 + n, f"n{n}", slot_s(n)) for n in range(11)]
        self.add("a/b/saved/sacct", HEADER + "".join(records) + record("77_1", "t", 9e5, 1011))
        for n in range(4):
            start = event("start", slot_s(20 + n), str(2000 + n), gpus=8, hosts=f"m{n}")
            end = event("end", slot_s(20 + n) + 200, str(2000 + n), state="FAILED")
            self.send(events_request([start, end]))

    def add(self, name, text, **flags):
        path = write(self.folder / name, text)
        (read,) = import_paths(self.store, [path], Options(**flags))
        assert not read.error

    def send(self, request):
        trainers = [found for found in FORMATS if found.parse_line]
        is_logs = hasattr(request, "resource_logs")
        batch = read_logs(request, trainers, "UTC") if is_logs else read_metrics(request)
        self.committer.submit(batch).result()

    def scrape(self, host, from_s):
        times_s = range(T0 + from_s, T0 + from_s + 200, 10)
        points = [point("DCGM_FI_DEV_GPU_UTIL", at_s, 90.0, gpu="0") for at_s in times_s]
        self.send(metrics_request(points, host))

    def place(self, pod, host, from_s, **more):
        told = {"kind": "pod", "name": pod, "host": host, "pod": f"ml/{pod}", **more}
        self.send(events_request([event("place", from_s, "") | told]))

    def run_pass(self):
        outcome = self.analyst.run_pass(time.time_ns() // 1000)
        assert outcome.failed == {}
        return outcome

    def restart(self):
        """Long enough after the last change that none is followed again, and the upkeep has run."""
        self.store.command("TRUNCATE TABLE changes")
        self.store.command(f"DELETE FROM result_attempts WHERE NOT {current_among()}")
        self.analyst = Analyst(self.store)

    def check(self):
        outcome, whole = self.run_pass(), analyse_all(self.store)
        for view in VIEWS:
            stored = self.store.read_view(view)
            assert_frame_equal(stored, whole[view], check_row_order=False, rel_tol=1e-12)
        return outcome

    def job(self, name):
        return self.store.read_view(JOBS).row(by_predicate=pl.col("job_id") == name, named=True)


@pytest.fixture
def site(store, tmp_path, monkeypatch):
    monkeypatch.setattr(shelf, "FEWEST_JOBS", 1)
    monkeypatch.setattr(shelf, "PAUSE_US", 0)
    monkeypatch.setattr(shelf_map, "_KEPT_OF_A_FOLDER", 2)
    with open_store(str(store), create=True) as opened:
        made = Site(opened, tmp_path)
        yield made
        made.committer.close()


@pytest.mark.parametrize("restarts", [False, True])
def test_all_that_can_bear_on_a_job_takes_it_down(site, restarts):
    def restarted():
        site.analyst = Analyst(site.store) if restarts else site.analyst
        return site

    assert sorted(site.check().redone) == ["2000", "2001", "2002", "2003"]
    site.send(events_request([event("submit", 0, "3000")]))
    assert restarted().run_pass().jobs <= 5  # a restart follows the last minute's changes again
    site.send(events_request([event("submit", 0, "3001")]))
    assert site.run_pass().jobs == 1

    def log_lines(number):
        return "\n".join(megatron(planned=10, from_s=slot_s(number) + 10).lines)

    site.add("far/away/one/slurm-1001.out", log_lines(1))
    site.add("far/off/two/slurm-1011.out", log_lines(45))
    site.add("a/b/saved/beside.log", log_lines(2))
    site.send(logs_request(line_records("/x/y/z/run.log", log_lines(3).split("\n")), "n3"))
    traces = [inspector_line(0, slot_s(4) + 60 + n) for n in range(5)]
    site.send(logs_request(line_records("/t/n1-pid70.log", traces), "n1"))
    site.scrape("n5", slot_s(5))
    site.scrape("m0", slot_s(20))
    site.add("k/l/m/kern.log", f"{stamp(slot_s(6) + 190)}Z n6 kernel: {XID}\n")
    site.add("k/l/m/n7.log", f"{stamp(slot_s(7) + 190, '%b %e %T')} n7 kernel: {XID}\n")
    site.add("c/d/e/later", HEADER + record(4000, "n8", 8e5, comment="run=1008"))
    site.send(events_request([event("start", slot_s(21) + 900, "2001", gpus=8, hosts="m1")]))
    site.send(events_request([event("end", slot_s(21) + 999, "2001", state="COMPLETED")]))
    note = {"stream": 5, "path": "1009", "folder": "", "format": ANNOTATION, "imported": 1}
    site.store.write_facts({}, STREAMS.from_rows([note | {"options": '{"team": "red"}'}]))
    restarted().check()
    sources = {name: site.job(name)["goodput_source"] for name in ("1001", "1002", "1003", "77_1")}
    assert set(sources.values()) == {"steps"}
    assert {site.job(name)["goodput_source"] for name in ("1005", "2000")} == {"counters"}
    assert set(site.store.read_view(FINDINGS)["job_id"]) >= {"1006", "1007"}
    assert (site.job("1008")["attempts"], site.job("2001")["attempts"]) == (2, 2)
    assert site.job("1009")["team"] == "red"

    publishing.write_state(site.store, publishing.DEFAULTS_STATE, Options(price=3).to_json())
    site.add("p/q/r/prices.csv", f"cluster,start,price\n,{stamp(slot_s(10) + 100)},2\n")
    restarted().check()
    assert site.job("1010")["cost"] == pytest.approx(8 * (100 * 3 + 100 * 2) / 3600)


def test_a_file_that_comes_last_meets_what_was_there(site):
    site.scrape("late", slot_s(60))
    site.add("far/away/one/slurm-5001.out", "\n".join(megatron(from_s=slot_s(61) + 10).lines))
    site.run_pass()
    records = [record(5000, "late", slot_s(60)), record(5001, "n1", slot_s(61))]
    records += [record(5002, "n1", slot_s(62)), record(2002, "m2", slot_s(22))]
    site.add("c/d/e/later", HEADER + "".join(records) + record(1011, "t", 9e5))
    assert sorted(site.check().redone) == ["2002", "5000", "5001", "77_1"]


@pytest.mark.parametrize("is_shelved", [True, False])
def test_jobs_go_when_their_file_is_read_with_other_columns(site, monkeypatch, is_shelved):
    def forget_and_pass(streams, forget=site.store.forget_streams):
        forget(streams)
        site.run_pass()

    monkeypatch.setattr(shelf, "FEWEST_JOBS", 1 if is_shelved else 200)
    monkeypatch.setattr(site.store, "forget_streams", forget_and_pass)
    rows = "".join(f"{600 + n}|{700 + n}|FAILED|00:10:00|gres/gpu=8\n" for n in range(3))
    site.add("c/d/e/bare", rows, columns="JobID,UID,State,Elapsed,AllocTRES")
    site.run_pass()
    site.add("c/d/e/bare", rows, columns="UID,JobID,State,Elapsed,AllocTRES")
    site.check()
    assert site.job("700")["gpu_hours"] == pytest.approx(8 / 6)


def deliveries(site):
    """Jobs with logs, traces and runs of the SDK, and all the ways in which they meet."""

    def held(job, host, slot, state="COMPLETED", **more):
        start = event("start", slot_s(slot), job, gpus=8, hosts=host, **more)
        end = event("end", slot_s(slot) + 200, job, state=state)
        return partial(site.send, events_request([start, end]))

    def tailed(path, host, lines, slot):
        records = line_records(path, lines, T0 + slot_s(slot) + 190)
        return partial(site.send, logs_request(records, host))

    def logged(path, host, slot, *steps, **model):
        return tailed(path, host, megatron(*steps, from_s=slot_s(slot) + 10, **model).lines, slot)

    def traced(path, slot, rank=0):
        lines = [inspector_line(rank, slot_s(slot) + 60 + n) for n in range(5)]
        return tailed(path, "n1", lines, slot)

    launch = Launch(8, run="by-the-sdk").steps(range(1, 5)).end()
    marked = attributes({"flopledger.format": "sdk"})
    of_sdk = [{"body": {"stringValue": line}, "attributes": marked} for line in launch.lines()]
    note = {"stream": 5, "path": "8003", "folder": "", "format": ANNOTATION, "imported": 1}
    noted = STREAMS.from_rows([note | {"options": '{"team": "red"}'}])
    copy = "\n".join(megatron(from_s=slot_s(33) + 10, num_layers=3).lines)
    xid = f"{stamp(slot_s(34) + 190)}Z n1 kernel: {XID}\n"
    died = f"slurmstepd: error: *** JOB 8009 ON p9 CANCELLED AT {stamp(slot_s(39) + 150)} ***"
    early = [*megatron(1, 3, slot_s(39) + 10, num_layers=9).lines, died]
    return {
        "first": held("8001", "p1", 31, "FAILED"),
        "first's log": logged("/l/8001/a.out", "p1", 31, 1, 10, num_layers=1),
        "first's errors": tailed("/l/8001/a.err", "p1", ["torch.OutOfMemoryError: CUDA"], 31),
        "resumed": held("8002", "p2", 32),
        "resumed log": logged("/l/8002/a.out", "p2", 32, 9, 18, num_layers=1),
        "by host": held("8003", "p3", 33),
        "by host's log": logged("/m/x/y/train.out", "p3", 33, num_layers=3),
        "by host's copy": partial(site.add, "u/v/w/copy.log", copy),
        "by host's note": partial(site.store.write_facts, {}, noted),
        "traced": held("8004", "n1", 34),
        "one rank": traced("/t/a/n1-pid70.log", 34),
        "the other rank": traced("/t/a/n1-pid71.log", 34, 1),
        "its Xid": partial(site.add, "k/l/m/kern.log", xid),
        "shared": held("8005", "n1", 35),
        "its rival": held("8006", "n1", 35),
        "either's trace": traced("/s/b/c/n1-pid70.log", 35),
        "in a run": held("8007", "p7", 37, run="long"),
        "in that run": held("8008", "p8", 38, run="long"),
        "its samples": partial(site.scrape, "p7", slot_s(37)),
        "died early": held("8009", "p9", 39, "FAILED"),
        "with no checkpoint": tailed("/l/8009/a.out", "p9", early, 39),
        "began again": held("8010", "p10", 40),
        "from nothing": logged("/l/8010/a.out", "p10", 40, num_layers=9),
        "on a pod": held("8011", "w1", 41),
        "on it later": held("8012", "w1", 43),
        "the pod": partial(site.place, "w1", "metal-1", slot_s(41) - 900),
        "the pod again": partial(site.place, "w1", "metal-2", slot_s(42)),
        "its machine's samples": partial(site.scrape, "metal-2", slot_s(43)),
        "the SDK": partial(site.send, logs_request(of_sdk[:4])),
        "its other ranks": partial(site.send, logs_request(of_sdk[4:])),
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHELF_SEEDS", 2))))
def test_jobs_with_logs_and_traces_come_out_the_same_in_any_order(site, seed):
    chance, due = random.Random(seed), list(deliveries(site).items())
    for name, deliver in chance.sample(due, len(due)) if seed else due:
        print(name)
        deliver()
        site.run_pass()
        if seed % 2 and chance.random() < 0.3:
            site.restart()
    site.check()
    assert (site.job("8001")["attempts"], site.job("8009")["attempts"]) == (2, 2)
    assert site.job("8004")["collectives"] == 5
    assert site.job("8012")["goodput_source"] == "counters"

    site.restart()
    site.send(events_request([event("submit", slot_s(99), "3000")]))
    assert site.run_pass().jobs <= 6
    streams = inventory.read_all(site.store, with_shelved=False)[STREAMS]["path"]
    assert not [path for path in streams if path.startswith(("/l/", "/t/", "the SDK"))]


def test_a_release_that_defines_the_results_anew_redoes_the_shelf(site, monkeypatch):
    for name in ("by host", "by host's log"):
        deliveries(site)[name]()
    site.run_pass()
    for module in (fingerprint, shelf, summary):
        monkeypatch.setattr(module, "DEFINITIONS", 2)
    site.restart()
    site.check()
    assert set(site.store.read_view(JOBS)["definitions"]) == {2}


@pytest.mark.parametrize("restarts", [False, True])
def test_what_reaches_every_job_takes_them_down_a_few_at_a_time(site, monkeypatch, restarts):
    monkeypatch.setattr(shelf, "STREAMS_IN_A_PASS", 1)
    due = deliveries(site)
    for name in ("first", "first's log", "by host", "by host's log", "traced", "one rank"):
        due[name]()
    site.run_pass()
    site.add("p/q/r/prices.csv", f"cluster,start,price\n,{stamp(0)},2\n")
    site.send(events_request([event("eval", slot_s(34) + 99, "8004", duration_s=9)]))
    site.add("c/d/e/later", HEADER + record(6000, "p3", slot_s(33)) + record(6001, "x", 0))
    outcome = site.analyst.run_pass(time.time_ns() // 1000, Pace(time.monotonic() + 600))
    assert ("8004" in outcome.behind, site.job("8004")["cost"]) == (True, None)
    site.analyst = Analyst(site.store) if restarts else site.analyst
    assert not site.check().behind
    assert site.job("8004")["cost"] == pytest.approx(8 * 200 * 2 / 3600)


@pytest.mark.parametrize("restarts", [False, True])
def test_jobs_on_nodes_that_are_pods_are_shelved_until_their_machine_changes(site, restarts):
    def jobs_in_a_pass():
        site.send(events_request([event("submit", slot_s(99), "3000")]))
        return site.run_pass().jobs

    def machines():
        attempts = site.store.read_view(ATTEMPTS).filter(pl.col("job_id").str.starts_with("6"))
        return attempts.sort("job_id")["hosts"].list.first().to_list()

    site.add("c/d/e/later", HEADER + "".join(record(6000 + n, "w1", slot_s(n)) for n in range(4)))
    site.place("w1", "metal-1", slot_s(1) - 900)
    site.check()
    site.store.command("TRUNCATE TABLE changes")
    assert (machines(), jobs_in_a_pass()) == (["w1", *["metal-1"] * 3], 1)
    for host, slot, taken_down, expected in (
        ("metal-9", 50, 0, ["w1", *["metal-1"] * 3]),
        ("metal-2", 3, 1, ["w1", "metal-1", "metal-1", "metal-2"]),
        ("metal-0", 0, 1, ["metal-0", "metal-1", "metal-1", "metal-2"]),
    ):
        site.place("w1", host, slot_s(slot) - 900)
        if restarts:
            site.restart()
        assert (jobs_in_a_pass(), machines()) == (1 + taken_down, expected)
    assert jobs_in_a_pass() == 1
    site.check()


def test_what_comes_late_about_a_node_that_is_a_pod_reaches_its_job(site):
    def hosts():
        site.check()
        return site.store.read_job_rows(ATTEMPTS, ["6000"])["hosts"].item().to_list()

    start = event("start", slot_s(51), "6000", gpus=8, hosts="w1")
    site.send(events_request([start, event("end", slot_s(51) + 200, "6000", state="FAILED")]))
    site.place("w1", "metal-1", slot_s(49))
    assert hosts() == ["metal-1"]
    site.place("w1", "metal-1", slot_s(49), end=T0 + slot_s(50))
    assert hosts() == ["w1"]
    for host, later_s in (("metal-2", 100), ("metal-3", 200)):
        site.place("w1", host, slot_s(50) + later_s)
        assert hosts() == [host]
    site.add("k/l/w1/dmesg.log", f"{stamp(slot_s(51) + 190)}Z {XID}\n")
    site.check()
    assert site.store.frame("SELECT host, jobs FROM faults").rows() == [("metal-3", ["6000"])]


def test_the_keys_of_replaced_results_are_deleted(site, monkeypatch):
    def machines():
        return site.store.frame("SELECT name FROM shelf_keys WHERE kind = 'machine'")["name"]

    for host, from_s in (("metal-1", -900), ("metal-2", -600)):
        site.place("n0", host, from_s)
        site.run_pass()
    assert len(machines()) == 2
    monkeypatch.setattr(publishing, "_KEEP_UNPOINTED_NS", 0)
    publishing.drop_replaced_results(site.store)
    assert machines().to_list() == ['["n0", "metal-2"]']


def log_of(slot):
    return megatron(from_s=slot_s(slot) + 10, num_layers=slot).lines


def run_job(site, slot, folder="/scratch/logs"):
    job, host, began_s = str(9000 + slot), f"h{slot}", slot_s(slot)
    start = event("start", began_s, job, gpus=8, hosts=host)
    site.send(events_request([start, event("end", began_s + 200, job, state="COMPLETED")]))
    records = line_records(f"{folder}/train-{job}.out", log_of(slot), T0 + began_s + 190)
    site.send(logs_request(records, host))


def test_jobs_are_not_taken_down_for_the_name_of_a_folder(site):
    run_job(site, 50)
    run_job(site, 51, "/scratch/7777")
    site.run_pass()
    run_job(site, 52)
    assert site.run_pass().jobs == 1
    # Unless a job turns out to have that name.
    site.send(events_request([event("start", 0, "7777", gpus=8), event("end", 9, "7777")]))
    assert site.check().jobs == 2


def test_an_error_stream_of_no_job_neither_empties_the_shelf_nor_hides_it(site):
    site.add("s/t/u/lost.err", "torch.OutOfMemoryError: CUDA out of memory\n")
    run_job(site, 50)
    site.run_pass()
    site.restart()
    site.send(events_request([event("submit", slot_s(99), "3000")]))
    assert site.run_pass().jobs == 1
    for slot in (51, 52):
        run_job(site, slot)
    site.run_pass()
    for slot in (51, 52):
        site.add(f"u/v/w/copy-{slot}.log", "\n".join(log_of(slot)))
        assert f"90{slot}" in site.run_pass().redone
    site.check()


def test_prices_that_come_during_a_pass_reach_the_shelf(site, monkeypatch):
    def read_then_import(*arguments, read=shelf.Shelf.pointers):
        site.add("p/q/r/prices.csv", f"cluster,start,price\n,{stamp(0)},2\n")
        return read(*arguments)

    site.run_pass()
    site.send(events_request([event("submit", slot_s(99), "3000")]))
    with monkeypatch.context() as patch:
        patch.setattr(shelf.Shelf, "pointers", read_then_import)
        site.run_pass()
    site.run_pass()
    assert site.job("2000")["cost"] == pytest.approx(8 * 200 * 2 / 3600)


def test_a_restart_finds_the_jobs_that_were_taken_down_and_put_off(site, monkeypatch):
    site.run_pass()
    publishing.write_state(site.store, publishing.DEFAULTS_STATE, Options(price=3).to_json())
    site.restart()
    with monkeypatch.context() as patch:
        patch.setattr(redoing, "_GRACE_S", 0)
        outcome = site.analyst.run_pass(time.time_ns() // 1000, Pace(time.monotonic()))
    assert "2000" in outcome.behind
    site.restart()
    site.run_pass()
    assert site.job("2000")["cost"] == pytest.approx(8 * 200 * 3 / 3600)
