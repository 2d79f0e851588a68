import json

import pytest

from support import event, run, worked_example, write_events


@pytest.fixture
def sql(tmp_path, store):
    formula = [event("start", 0, job="=1+1", gpus=1), event("end", 5, job="=1+1")]
    run("import", write_events(tmp_path / "e.csv", worked_example() + formula), "--store", store)
    return lambda query, *flags, **more: run("sql", query, *flags, "--store", store, **more)


def test_views_agree_with_the_report(sql):
    query = (
        "SELECT entry, sum(gpu_seconds) / any(gpus) AS s FROM ledger JOIN jobs USING job_id "
        "WHERE job_id = 'j' GROUP BY entry ORDER BY s DESC LIMIT 2; -- the largest"
    )
    assert sql(query).stdout == "entry\ts\nproductive\t500\nstall\t300\n"


def test_formats(sql):
    query = "SELECT attempt, last_step FROM attempts WHERE job_id = 'j' ORDER BY attempt"
    assert sql(query, "--format", "csv").stdout == '"attempt","last_step"\n1,30\n2,50\n'
    assert json.loads(sql(query, "--format", "json").stdout)["rows"] == 2
    assert sql("-", stdin=f"{query} FORMAT Values").stdout.strip() == "(1,30),(2,50)"
    assert "│" in sql(query, "--format", "table").stdout


@pytest.mark.parametrize("how", [("", "--format", "CSV"), (" FORMAT CSV",)])
def test_a_name_like_a_formula_stays_text_in_csv(sql, how):
    assert sql("SELECT min(job_id), -1 FROM jobs" + how[0], *how[1:]).stdout == '"\'=1+1",-1\n'


@pytest.mark.parametrize(
    "query",
    [
        "DROP TABLE job_events",
        "INSERT INTO result_pointers VALUES ('j', 18446744073709551615)",
        "SELECT 1; DROP VIEW jobs",
        "SET readonly = 0",
        "SELECT 1 SETTINGS readonly = 0",
        "WITH x AS (SELECT 'j', 18446744073709551615) INSERT INTO result_pointers SELECT * FROM x",
        "SELECT 1 into /* hidden */ outfile '{out}'",
    ],
)
def test_a_query_cannot_write(sql, tmp_path, query):
    result = sql(query.format(out=tmp_path / "out"))
    assert (result.exit_code, result.stdout) == (1, "")
    assert not (tmp_path / "out").exists()
    assert sql("SELECT count() FROM jobs", "--format", "TSV").stdout == "2\n"


def test_a_mistake_is_explained(sql):
    result = sql("SELECT godput FROM jobs")
    assert result.exit_code == 1
    assert "godput" in result.stderr


def test_a_parameter_stays_text(sql):
    query = (
        "SELECT count(), {odd:String}, {list:Array(UInt8)} FROM jobs WHERE job_id = {job:String}"
    )
    odd = "a'\\n\t=b"
    flags = ["--param", "job==1+1", "--param", f"odd={odd}", "--param", "list=[1,2]"]
    assert json.loads(sql(query, *flags, "--format", "JSONCompactEachRow").stdout) == [
        1,
        odd,
        [1, 2],
    ]
    assert sql(query, "--param", "job").exit_code == 2


def test_files_are_out_of_reach_and_results_are_bounded(sql, tmp_path, monkeypatch):
    assert "was refused" in sql(f"SELECT file('{tmp_path / 'e.csv'}')").stderr
    monkeypatch.setenv("FLOPLEDGER_SQL_MAX_ROWS", "1")
    result = sql("SELECT * FROM jobs")
    assert (result.exit_code, result.stdout, "max rows: 1" in result.stderr) == (1, "", True)
