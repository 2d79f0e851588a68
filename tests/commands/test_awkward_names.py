"""Names that SQL, HTML, a terminal, a shell or a spreadsheet would act on, through every output."""

import csv
import html
import io
import json
import re
import shlex
import subprocess

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from flopledger.alerts.replay import replay
from flopledger.alerts.rules.own import LIMITS
from flopledger.alerts.settings import read_settings
from flopledger.app.service.health import RunningJobs
from flopledger.app.service.shared_store import SharedStore
from flopledger.core.places import Place
from flopledger.core.remedies import take_out
from flopledger.dashboards.blocks import Columns, Download
from flopledger.dashboards.sections import cost, job_list, nodes
from flopledger.dashboards.sections.findings import commands_in
from flopledger.dashboards.views import Views
from flopledger.dashboards.window import Window
from flopledger.sql.connection import connect
from flopledger.sql.read_only import Reader
from flopledger.sql.store import Store, open_store

from alert_support import CONTRACTS, HIDDEN_PATH, ROUTING_KEY, us
from support import T0, event, report, run, steps, write, write_events

TAIL = "');--%s{a:String}\\\"<img/src=x><!channel>&$(false)"
UNSEEN = "\x1b[2J\x9b\u202e\u2028\nVerdict"
JOB, USER, TEAM, CLUSTER = (f"{start}{TAIL}{UNSEEN}." for start in ("=j", "@u", "+t", "-c"))
HOST = "-n'\"<img>;$(false)"
ACTS = re.compile("[\x1b\x9b\u202e\u2028]|\nVerdict\\.")


@pytest.fixture(scope="module")
def location(module_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    labels = {"user": USER, "team": TEAM, "cluster": CLUSTER, "gpus": 8, "hosts": HOST}
    events = [event("start", 0, JOB, **labels), *steps(1, 20, 10, job=JOB)]
    events += [event("end", 500, JOB, state="NODE_FAIL", reason=JOB)]
    events += [event("start", 900, JOB, allocation="2", **labels)]
    write_events(folder / "events.jsonl", events)
    fault = {"__REALTIME_TIMESTAMP": (T0 + 215) * 10**6, "_HOSTNAME": HOST}
    fault["MESSAGE"] = f"NVRM: Xid (PCI:0000:9b:00): 79, pid=7, name={TAIL}\x9b, fell off the bus"
    write(folder / f"kernel{UNSEEN}.", json.dumps(fault))
    write(folder / f"noise{UNSEEN}.", "noise")
    result = run("import", folder, "--store", module_store, "--price", 2)
    assert (result.exit_code, "noise" in result.stderr, ACTS.search(result.output)) == (
        0,
        True,
        None,
    )
    return module_store


@pytest.fixture(scope="module")
def job(location):
    (job,) = report("--store", location, f"--job={JOB}")["jobs"]
    assert (job["job_id"], job["user"], job["team"], job["cluster"]) == (JOB, USER, TEAM, CLUSTER)
    return job


def test_the_terminal(location, job):
    (finding,) = job["findings"]
    for arguments in (
        ("report", "--all"),
        ("report", "--json"),
        ("report", "--finding", finding["finding_id"]),
        ("report", f"--job={JOB}x"),
        ("sql", "SELECT job_id, user FROM jobs", "--format", "table"),
        ("alerts", "replay"),
        ("doctor", "--json", f"--job={JOB}"),
    ):
        output = run(*arguments, "--store", location).output
        assert ("<img" in output, ACTS.search(output)) == (True, None), arguments


def words_of(command):
    """As a real shell passes them on."""
    script = f"printf '%s\\0' {command}"
    return subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout.split("\0")


def test_the_commands(job):
    (command,) = commands_in(job["findings"][0]["action"])
    assert words_of(command.text) == ["sbatch", f"--exclude={HOST}", ""]


@pytest.mark.parametrize("scheduler", ["slurm_node", "kubernetes_node", "name"])
def test_a_name_cannot_pass_for_a_command(scheduler):
    def offered(name):
        place = Place(**{"name": name, "host": name, scheduler: name})
        return [shlex.split(one.text) for one in commands_in(take_out([place], "Xid 79"))]

    assert offered("a`kubectl cordon b`") == offered("a\x1b[2J") == []
    assert all(words[-1] != HOST or words[-2] == "--" for words in offered(HOST))
    assert list(commands_in("Look at a`kubectl cordon b; false`.")) == []


def flattened(blocks):
    for block in blocks:
        parts = block.columns if isinstance(block, Columns) else ()
        yield from [one for part in parts for one in flattened(part)] if parts else [block]


def test_pages_and_the_html_report(location, tmp_path):
    assert run("report", "--store", location, "--html", tmp_path / "page.html").exit_code == 0
    with open_store(str(location)) as store:
        views, whole = Views(store), Window()
        pages = [
            job_list.job_list(views, job_list.Selection(JOB, None, TEAM), whole),
            nodes.one_node(views, HOST, whole),
            cost.spend(views, "user", whole),
        ]
        texts = ["".join(b for b in flattened(page) if isinstance(b, str)) for page in pages]
    for text in (*texts, (tmp_path / "page.html").read_text()):
        assert TAIL in html.unescape(text)
        assert ("<img" in text, ACTS.search(text)) == (False, None)


def test_csv(location):
    query = "SELECT job_id, user, team, cluster, -1 FROM jobs WHERE job_id = {job:String}"
    answer = run("sql", query, "--param", f"job={JOB}", "--format", "csv", "--store", location)
    (_, row) = csv.reader(io.StringIO(answer.stdout))
    assert row == [*(f"'{name}" for name in (JOB, USER, TEAM, CLUSTER)), "-1"]
    with open_store(str(location)) as store:
        page = flattened(cost.spend(Views(store), "user", Window()))
        files = [b.data() if callable(b.data) else b.data for b in page if isinstance(b, Download)]
    cells = {
        cell for data in files for row in csv.reader(io.StringIO(data.decode())) for cell in row
    }
    assert (f"'{TEAM}" in cells, TEAM in cells) == (True, False)


def test_metrics(location):
    with open_store(str(location)) as store:
        (registry := CollectorRegistry()).register(RunningJobs(SharedStore(store)))
        page = generate_latest(registry).decode()
    families = {one.name: one.samples for one in text_string_to_metric_families(page)}
    (sample,) = families["flopledger_job_gpus"]
    assert sample.labels == {"job_id": JOB, "user": USER, "team": TEAM, "cluster": CLUSTER}


def test_each_receiver(location):
    tables = [
        {"name": kind, "type": kind, "url": f"http://127.0.0.1{HIDDEN_PATH}"} for kind in CONTRACTS
    ]
    tables[list(CONTRACTS).index("pagerduty")]["routing_key"] = ROUTING_KEY
    settings = read_settings(receivers=tables)
    with connect(str(location), create=False) as client:
        span_us, link = (us(0), us(1000)), "https://ledger.example"
        sent = replay(Store(client), Reader(client, LIMITS), settings, *span_us, 15, link).sent
    notices = [notice for notice, _ in sent]
    assert {JOB, HOST} <= {name for one in notices for name in one.labels.values()}
    for kind, receiver in zip(CONTRACTS, settings.receivers, strict=True):
        for notice in notices:
            request = receiver.request(notice, us(480))
            headers = {name.lower(): value for name, value in request.headers.items()}
            path = request.url.removeprefix("http://127.0.0.1")
            assert CONTRACTS[kind](json.loads(request.body), path, headers, request.body) < 300
            assert not ACTS.search(notice.headline + notice.link + notice.annotations["action"])
