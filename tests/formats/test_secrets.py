"""Credentials are not stored, whatever text they come in."""

import json

import pytest
import scheduler_samples as slurm
from otlp_samples import lines_request, objects_request
from properties import facts_sent
from reading_support import read

from flopledger.ingest.formats import line_formats

from health_samples import diag_4, nccl_run
from live import events_request
from samples import CONFIG, TEXT_SAMPLES
from support import event, run, write

KEY = "Zq7" * 8
SECRETS = (
    f"hf_{KEY}",
    f"https://bucket.example/model.pt?X-Amz-Credential={KEY}&X-Amz-Signature={KEY}",
    f"https://ann:{KEY}@git.example/models.git",
    f"WANDB_API_KEY={KEY}",
    f"{{'Authorization': 'Bearer {KEY}'}}",
    f"--hf-token {KEY}",
    f"https://hooks.slack.com/services/T0/B0/{KEY}",
)


def stored(folder, text):
    _, reading, frames = read(folder, text.encode())
    return repr([reading.warnings(), *(frame.rows() for frame in frames.values())])


def sent(request):
    batch = facts_sent("logs", request.SerializeToString())
    return repr([batch.examples, *(f.rows() for own in batch.facts.values() for f in own)])


@pytest.mark.parametrize("name", [*(found.name for found in line_formats()), "job_stderr"])
def test_no_line_of_a_log_keeps_one(tmp_path, name):
    lines = TEXT_SAMPLES[name].splitlines()
    errors = [f"RuntimeError: cannot fetch {secret} today" for secret in SECRETS]
    tainted = [f"{line} {secret}" for line in lines for secret in SECRETS]
    log = "\n".join([*lines, *errors, *tainted, f"0: {SECRETS[0]}"])
    text = stored(tmp_path, log)
    assert "RuntimeError: cannot fetch" in text or name == "mllog"
    assert KEY[:9] not in text


def test_nor_does_a_live_log_or_the_example_of_a_rejected_record():
    lines = [f"RuntimeError: cannot fetch {secret} today" for secret in SECRETS]
    lines += [f"0: {SECRETS[0]}", f"iter 1: loss {SECRETS[2]}, time 9.5ms"]
    text = sent(lines_request("megatron", "\n".join(lines)))
    assert ("cannot fetch" in text, "the loss is" in text, KEY[:9] in text) == (True, True, False)


def sdk_record(text):
    record = json.loads(TEXT_SAMPLES["sdk"].splitlines()[0])
    settings = {"model_config": CONFIG | {"_name_or_path": text, "hub": text}, "model": text}
    stall = {"since_us": record["time_us"], "stack": [f"load({text})"]}
    return json.dumps(record | {"reason": text, "settings": settings, "stall": stall})


def annotated_pod(text):
    annotations = {"flopledger.model": text, "kubectl.kubernetes.io/last-applied": text}
    pod = slurm.pod("w-0", "a", 10, 500, exit=(1, text), annotations=annotations)
    pod["spec"]["containers"][0] |= {"args": [text], "env": [{"name": "HUB", "value": text}]}
    pod["status"]["reason"] = text
    return pod


def ending(text):
    return event("end", 9, state="FAILED", reason=f"died at {text}", model=text)


FREE_TEXT = {
    "an event's reason": lambda text: json.dumps(ending(text)),
    "sacct's comment and submit line": lambda text: (
        "JobID|State|Elapsed|AllocTRES|Comment|SubmitLine\n"
        f"7|FAILED|1:00|gres/gpu=4|model={text}|sbatch {text}\n"
    ),
    "scontrol's comment and command": lambda text: slurm.controller_job().replace(
        "/runs/a.sh", f"{text}\n   Comment=model={text}"
    ),
    "a node's reason": lambda text: slurm.controller_node("n1", "DRAIN", f"see {text}"),
    "a pod": lambda text: slurm.listed(annotated_pod(text)),
    "the SDK's reason, stack and settings": sdk_record,
    "a diagnostic's warning": lambda text: diag_4({1: (5, 2, text)}),
    "a failure of nccl-tests": lambda text: nccl_run(
        ["n1"], error=f"n1: Test NCCL failure common.cu:9 '{text}'"
    ),
}


@pytest.mark.parametrize("name", FREE_TEXT)
def test_nor_does_other_free_text(tmp_path, name):
    assert "plainword" in stored(tmp_path, FREE_TEXT[name]("plainword"))
    for secret in SECRETS:
        assert KEY[:9] not in stored(tmp_path, FREE_TEXT[name](secret)), secret


def test_nor_does_free_text_over_otlp():
    for secret in ("plainword", *SECRETS):
        objects, events = objects_request([annotated_pod(secret)]), events_request([ending(secret)])
        for text in map(sent, (objects, events, lines_request("sdk", sdk_record(secret)))):
            assert ("plainword" in text, KEY[:9] in text) == (secret == "plainword", False)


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
