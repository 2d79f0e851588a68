"""`report --html` and `report --finding`."""

import json
import re
from html.parser import HTMLParser

import pytest

from flopledger.core.redaction import anonymous
from flopledger.dashboards.sections.findings import commands_in

from support import event, only_job, run, steps, write, write_events

NAME = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    labels = {"user": "user07", "team": "vision-team", "gpus": 8, "hosts": "n1", "gpu_model": NAME}
    events = [event("start", 0, **labels), *steps(1, 20, 10), event("end", 500, state="NODE_FAIL")]
    write_events(folder / "events.csv", events)
    process = "pid=7, name=/home/user07/train, run by user07 with HF_TOKEN=abc123"
    line = f"n1 kernel: NVRM: Xid (PCI:0000:9b:00): 79, {process}, GPU has fallen off the bus."
    write(folder / "kern.log", f"2026-05-28T20:30:15+00:00 {line}\n")
    return folder


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_page_has_its_charts_and_fetches_nothing(folder, tmp_path):
    result = run("report", folder, "--html", tmp_path / "report.html")
    assert (result.exit_code, result.stdout) == (0, "")
    page = Page((tmp_path / "report.html").read_text())
    assert page.tags.count("svg") == 3
    assert {"script", "link", "img", "image"}.isdisjoint(page.tags)
    assert {"src", "href", "xlink:href"}.isdisjoint(page.attributes)
    for text in (NAME, "Xid 79", "lost_work", "Step time (s)", "FLOPs are unknown"):
        assert text in page.text


def test_one_reading_of_standard_input_gives_the_page_and_the_json(folder, tmp_path):
    text = (folder / "events.csv").read_text()
    result = run("report", "-", "--html", tmp_path / "page.html", "--json", stdin=text)
    alone = run("report", "-", "--json", stdin=text)
    assert json.loads(result.stdout)["jobs"] == json.loads(alone.stdout)["jobs"]
    assert "lost_work" in (tmp_path / "page.html").read_text()


def test_an_unknown_mfu_has_no_chart_though_the_tokens_are_known(tmp_path):
    events = [event("start", 0, gpus=8), *steps(1, 20, 10, tokens=4096)]
    run("report", write_events(tmp_path / "events.csv", events), "--html", tmp_path / "page.html")
    assert "There is no MFU for each step." in (tmp_path / "page.html").read_text()


def test_a_ticket_has_the_hardware_and_nobody(folder):
    (finding,) = [f for f in only_job(folder)["findings"] if f["kind"] == "gpu_fault"]
    ticket = run("report", folder, "--finding", finding["finding_id"]).stdout
    assert ticket.startswith("Subject: GPU fault on n1\n")
    for text in ("Began: 2026-05-28 20:30:15 UTC", "Xid 79", "sbatch --exclude=n1"):
        assert text in ticket
    lost = re.search(r"GPU-hours lost: ([\d.]+)", ticket)
    assert float(lost[1]) == pytest.approx(finding["cost_gpu_hours"], rel=0.01)
    assert not re.search("user07|vision-team|abc123|/home", ticket)


def test_an_unknown_finding_is_an_error(folder):
    result = run("report", folder, "--finding", "nope")
    assert (result.exit_code, "there is no finding 'nope'" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("s3://b/k?X-Amz-Signature=abc&x=1 failed", "s3://b/k?[removed] failed"),
        ("https://me:pw@host/db", "https://host/db"),
        ("WANDB_API_KEY='a b' --hf-token xyz", "WANDB_API_KEY=[removed] --hf-token [removed]"),
        ("Authorization: Bearer abcdefghijklmnop", "Authorization: Bearer [removed]"),
        ("key hf_" + "a" * 30, "key [removed]"),
        ("in /users/someone/run/train.py, /dev/nvidia0", "in …/train.py, /dev/nvidia0"),
        ("someone@example.org", "[removed]"),
        ("pod ml/User07-worker_3 on user07-gpu-1", "pod ml/[removed]-worker_3 on user07-gpu-1"),
        ("4,096 tokens a step at 12 GB/s, user071", "4,096 tokens a step at 12 GB/s, user071"),
    ],
)
def test_what_leaves_the_team(text, left):
    assert anonymous(text, ["user07"], kept=["user07-gpu-1"]) == left


def test_half_a_command_is_not_offered_for_copying():
    action = "Restart: `sbatch '--exclude=a`id`b'`. Or `kubectl cordon n1`."
    assert [command.text for command in commands_in(action)] == ["kubectl cordon n1"]
