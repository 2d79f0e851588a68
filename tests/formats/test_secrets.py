"""Credentials that a trainer prints are not stored."""

import json

import pytest
from reading_support import read

from flopledger.ingest.formats import line_formats

from samples import CONFIG, TEXT_SAMPLES
from support import run, write

KEY = "Zq7" * 8
SECRETS = (
    f"hf_{KEY}",
    f"https://bucket.example/model.pt?X-Amz-Credential={KEY}&X-Amz-Signature={KEY}",
    f"https://ann:{KEY}@git.example/models.git",
    f"WANDB_API_KEY={KEY}",
    f"{{'Authorization': 'Bearer {KEY}'}}",
    f"--hf-token {KEY}",
)


def stored(folder, text):
    _, reading, frames = read(folder, text.encode())
    return repr([reading.warnings(), *(frame.rows() for frame in frames.values())])


@pytest.mark.parametrize("name", [*(found.name for found in line_formats()), "job_stderr"])
def test_no_line_of_a_log_keeps_one(tmp_path, name):
    lines = TEXT_SAMPLES[name].splitlines()
    errors = [f"RuntimeError: cannot fetch {secret} today" for secret in SECRETS]
    tainted = [f"{line} {secret}" for line in lines for secret in SECRETS]
    text = stored(tmp_path, "\n".join([*lines, *errors, *tainted]))
    assert "RuntimeError: cannot fetch" in text or name == "mllog"
    assert KEY[:9] not in text


def test_nor_does_a_models_configuration(tmp_path):
    config = CONFIG | {
        "use_auth_token": KEY,
        "hub": {"url": SECRETS[1]},
        "_name_or_path": SECRETS[2],
    }
    text = stored(tmp_path, json.dumps(config))
    assert ("hidden_size" in text, KEY[:9] in text) == (True, False)


def test_the_report_gives_the_error_without_it(tmp_path):
    failure = f"Traceback (most recent call last):\nValueError: bad token {SECRETS[0]}\n"
    path = write(
        tmp_path / "train.log", "\n".join(TEXT_SAMPLES["megatron"].splitlines()) + "\n" + failure
    )
    output = run("report", "--json", path).stdout
    assert ("bad token [removed]" in output, KEY[:9] in output) == (True, False)
