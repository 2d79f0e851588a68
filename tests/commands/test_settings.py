import pytest

from samples import TEXT_SAMPLES
from support import report, run, write


def cost(tmp_path, *flags):
    return report(write(tmp_path / "acct", TEXT_SAMPLES["sacct"]), *flags)["jobs"][0]["cost"]


def test_a_commands_table_outranks_the_top_and_a_flag_outranks_both(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOPLEDGER_CONFIG", str(write(tmp_path / "c.toml", "price = 1\n")))
    assert cost(tmp_path) == 8
    write(tmp_path / "c.toml", "price = 1\n[report]\nprice = 2\n")
    assert (cost(tmp_path), cost(tmp_path, "--price", "3")) == (16, 24)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prize = 1", "'prize'"),
        ("[sql]\nprice = 1", "'sql.price'"),
        ("price = ", "c.toml"),
        ("gpus = 0", "--gpus"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, cause):
    result = run("report", tmp_path, "--config", write(tmp_path / "c.toml", text))
    assert result.exit_code == 2
    assert cause in result.stderr
