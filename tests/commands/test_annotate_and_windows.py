import json
import re

import pytest

from live import Service
from support import (
    ROOT,
    T0,
    event,
    only_job,
    per_gpu,
    report,
    run,
    steps,
    worked_example,
    write_events,
)


def two_submissions(folder):
    first = [event("start", 0, gpus=8), *steps(1, 9, 0), event("end", 90, state="TIMEOUT")]
    again = [event("start", 400, gpus=8), *steps(6, 9, 400), event("end", 440, state="COMPLETED")]
    named = [one | {"job": job} for job, own in (("11", first), ("12", again)) for one in own]
    return write_events(folder / "events.csv", named)


def annotate(store, *arguments):
    result = run("annotate", "--store", store, *arguments)
    assert result.exit_code == 0, result.stderr


def test_annotations_join_label_and_are_cleared(store, tmp_path):
    run("import", "--store", store, two_submissions(tmp_path))
    name = "big'); DROP TABLE jobs --"
    annotate(store, "11", "12", "--run", name)
    model = "--model llama-3.1-8b --seq-len 8192 --global-batch 64 --gpu H100"
    annotate(store, name, "--provider", "acme", *model.split())
    job = only_job("--store", store)
    assert (job["job_id"], job["provider"], job["repeated_steps"]) == (name, "acme", 4)
    assert job["mfu"] == pytest.approx(0.34, abs=0.01)

    refused = run("annotate", "--store", store, "12", "13", "--team", "x")
    assert (refused.exit_code, "no job '13'" in refused.stderr) == (1, True)
    annotate(store, "12", "--clear")
    jobs = report("--store", store)["jobs"]
    assert [(job["job_id"], job["provider"], job["team"]) for job in jobs] == [
        ("12", None, None),
        (name, "acme", None),
    ]


@pytest.mark.system
def test_annotating_through_a_running_service(tmp_path):
    with Service(tmp_path / "store", "--roles", "receiver,analysis,sql") as service:
        run("import", "--store", service.store, two_submissions(tmp_path))
        annotate(service.store, "11", "12", "--run", "r", "--provider", "acme")
        rows = service.rows("SELECT job_id, provider, toInt32(attempts) AS n FROM jobs")
    assert rows == [{"job_id": "r", "provider": "acme", "n": 2}]


@pytest.mark.parametrize(
    "arguments",
    [
        ("annotate", "11"),
        ("annotate", "11", "--run", " "),
        ("report", "--since", "yesterday"),
        ("report", "--since", "2026"),
        ("report", "--since", "1h", "--until", "2d"),
    ],
)
def test_a_wrong_call(arguments):
    assert run(*arguments).exit_code == 2


def test_a_window_in_the_report_and_in_sql(store, tmp_path):
    run(
        "import", "--store", store, write_events(tmp_path / "e.csv", worked_example()), "--price", 9
    )
    since, until = T0 + 350, T0 + 1000
    job = only_job("--store", store, "--since", since, "--until", until)
    assert per_gpu(job) == {
        "productive": 50,
        "checkpoint": 20,
        "lost_work": 100,
        "stall": 300,
        "startup": 30,
        "restore": 30,
    }
    figures = [job[name] for name in ("goodput", "scheduling_goodput", "ettr", "cost")]
    assert figures == pytest.approx([50 / 530, 530 / 650, 50 / 650, 530 * 8 * 9 / 3600])
    assert "Goodput 9.4%" in job["verdict"]

    def ask(query, *flags):
        return json.loads(run("sql", "--store", store, "--format", "jsonl", query, *flags).stdout)

    query = re.search(r"```sql\n(WITH.*?)```", (ROOT / "docs/sql.md").read_text(), re.DOTALL)[1]
    row = ask(query, "--param", f"since={since}", "--param", f"until={until}")
    assert row["goodput"] == pytest.approx(50 / 530)
    hourly = "SELECT sum(gpu_seconds) AS s FROM ledger_hourly WHERE charged_to = 'provider'"
    assert ask(hourly)["s"] == pytest.approx(460 * 8)

    text = run("report", "--store", store).stdout
    assert re.search(r"1  node_failure  provider +1.51 +100 s +5 min +10\n", text)
