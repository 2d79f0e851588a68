"""All that programs may rely on, held to the snapshots in `pinned/`."""

import ast
import hashlib
import json
import re
from dataclasses import asdict

import click
import msgspec
import pytest

from flopledger.alerts.receivers import RECEIVERS
from flopledger.alerts.receivers.webhook import Webhook
from flopledger.alerts.rules import RULES
from flopledger.alerts.rules.own import OwnRule
from flopledger.app.cli import main
from flopledger.app.cli.settings import SECTIONS
from flopledger.core.errors import FlopledgerError
from flopledger.core.facts import JOB_EVENTS
from flopledger.core.gpus import custom_gpus
from flopledger.core.models import PRESETS
from flopledger.core.results import FINDING_KINDS, Cause, Entry, Party
from flopledger.dashboards.pages.navigation import PAGES
from flopledger.ingest.formats import FORMATS, event_table, log_pattern
from flopledger.sql import schema, views
from flopledger.sql.limits import Limits
from flopledger.sql.store import open_store

from alert_support import SECRET, Inbox, notice, resolution, us
from live import Service, events_request, wait_for
from pinning import hold_to_snapshot, json_keys, read_pinned
from released_files import expire_fleeting_rows
from samples import megatron, mllog
from support import ROOT, run, worked_example, write

PRESENT = "present"
SDK = ROOT / "sdk" / "flopledger_sdk"
SHIPPED = ("alerts", "app", "core", "dashboards", "deploy", "ingest", "sdk/flopledger_sdk", "sql")


def commands(command=main, name="flopledger"):
    yield name, command
    for word, below in getattr(command, "commands", {}).items():
        yield from commands(below, f"{name} {word}")


def sources(*folders):
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    return "".join(p.read_text() for p in paths if p.suffix in (".py", ".yaml", ".service"))


def test_commands_and_flags():
    found = {}
    for name, command in commands():
        found[name] = PRESENT
        arguments = [one for one in command.params if isinstance(one, click.Argument)]
        for place, one in enumerate(arguments, 1):
            many = "many" if one.nargs == -1 else "one"
            found[f"{name} argument {place}"] = many + ", required" * one.required
        for one in (one for one in command.params if isinstance(one, click.Option)):
            default = one.to_info_dict()["default"]
            terms = ["switch" if one.is_flag else one.type.name.removesuffix(" range")]
            terms += ["repeats"] * one.multiple + ["required"] * one.required
            terms += [f"default {default}"] * bool(default and not callable(default))
            for flag in (*one.opts, *one.secondary_opts):
                found[f"{name} {flag}"] = ", ".join(terms)
            for choice in getattr(one.type, "choices", ()):
                found[f"{name} {one.opts[0]} {choice}"] = PRESENT
            if one.envvar:
                found[f"{name} ${one.envvar}"] = one.opts[0]
    hold_to_snapshot("commands", found)


def keys_offered(read):
    with pytest.raises(FlopledgerError) as refusal:
        read([{"name": "x", "no_such_key": 1}])
    return str(refusal.value).partition("the keys are ")[2].split(", ")


def test_settings_and_variables():
    """Those that are flags too are pinned with the commands."""
    found = {f"[[{section}]]": PRESENT for section in SECTIONS}
    kinds = {f"[[alert_rule]] {name}": kind for name, kind in (RULES | {"own": OwnRule}).items()}
    kinds |= {f"[[alert_receiver]] {name}": kind for name, kind in RECEIVERS.items()}
    for name, kind in kinds.items():
        for one in msgspec.structs.fields(kind):
            found[f"{name} {one.name}"] = "required" if one.required else "optional"
    readers = {
        "custom_gpu": lambda tables: custom_gpus(json.dumps(tables)),
        "log_pattern": log_pattern.formats,
    }
    for name, read in readers.items():
        found |= {f"[[{name}]] {key}": PRESENT for key in keys_offered(read)}
    text = sources(*SHIPPED) + (ROOT / "docker-compose.yml").read_text()
    variables = set(re.findall(r"\bFLOPLEDGER_[A-Z_]*[A-Z]\b", text))
    variables |= {f"FLOPLEDGER_SQL_MAX_{name.upper()}" for name in asdict(Limits())}
    variables -= {one.envvar for _, command in commands() for one in command.params}
    hold_to_snapshot("settings", found | {f"${name}": PRESENT for name in variables})


def test_the_words_that_inputs_and_results_use():
    words = {
        "ledger entry": Entry,
        "party": Party,
        "cause": Cause,
        "finding": FINDING_KINDS,
        "format": [one.name for one in FORMATS],
        "model": [one.name for one in PRESETS],
        "event": event_table.EVENTS,
        "event column": JOB_EVENTS.columns.keys() - {"stream"},
        "page": map(str.lower, PAGES),
    }
    hold_to_snapshot("words", {f"{k} {word}": PRESENT for k, own in words.items() for word in own})


def test_json_keys(first_release, tmp_path):
    store = "--store", first_release / "store"
    with open_store(str(store[1])) as opened:
        expire_fleeting_rows(opened)
        opened.command("INSERT INTO rejections (cause, records, example) VALUES ('a', 1, 'b')")
        rules = json.dumps([["Sample", "info", False, "It failed."]])
        opened.command(
            f"INSERT INTO analysis_state (name, value) VALUES ('alert_rules', '{rules}')"
        )
    for number in range(5):
        write(tmp_path / "results" / f"result_{number}.txt", mllog(from_s=1000 * number))
    log = write(tmp_path / "train.log", "\n".join(megatron().lines) + "\n")
    model = "--model=llama-3.1-8b", "--seq-len=8192", "--gpu=H100"
    calls = [
        ("report", *store),
        ("report", *store, "--since=2026-05-01", "--until=2026-12-01"),
        ("compare", tmp_path / "results", log, "--threshold=1000", *model),
        ("mfu", *model, "--tokens-per-gpu-s=8000", "--recompute=full"),
        ("mfu", "--list"),
        ("doctor", *store),
        ("alerts list", "--all", *store),
        ("alerts replay", "--since=2026-05-01", "--until=2026-12-01", *store),
    ]
    found = {}
    for name, *flags in calls:
        result = run(*name.split(), *flags, "--json")
        assert result.exit_code == 0, result.stderr
        for key, kind in json_keys(json.loads(result.stdout), name).items():
            found[key] = found.get(key) or kind
    printing = {
        name.removeprefix("flopledger ")
        for name, command in commands()
        if any("--json" in one.opts for one in command.params)
    }
    assert printing == {name for name, *_ in calls}
    hold_to_snapshot("json", found)


def test_views(first_release):
    with open_store(str(first_release / "store")) as store:
        # What a view gives, which need not be the type that it declares.
        described = {
            view: store.frame(f"DESCRIBE (SELECT * FROM {view})").select("name", "type").rows()
            for view in views.public_views()
        }
    found = {
        f"{view}.{name}": f"column {place}, {kind}"
        for view, columns in described.items()
        for place, (name, kind) in enumerate(columns, 1)
    }
    hold_to_snapshot(
        "views", found, "Keep each column's name, type and place, and add new ones last."
    )


def test_the_webhook():
    found = {}
    for one in (notice(evidence=("Rank 5 is late.",)), resolution()):
        request = Webhook(name="a", url="http://127.0.0.1/", secret=SECRET).request(one, us(0))
        body = json.loads(request.body)
        found |= json_keys(body, "body") | {"body.version": body["version"]}
        found |= json_keys(json.loads(body["commonAnnotations"]["suspects_json"]), "suspects_json")
        found |= {f"header {name}": PRESENT for name in request.headers}
    of_a_node = notice(subject=msgspec.structs.replace(one.subject, job_id=None, host="n1"))
    found |= json_keys(of_a_node.labels, "body.alerts[].labels")
    found |= {"link to a job": one.link, "link to a node": of_a_node.link}
    hold_to_snapshot("webhook", found)


def signatures(owner, definition):
    """From the source, since the callbacks import trainers that need not be installed."""
    for method in (one for one in definition.body if isinstance(one, ast.FunctionDef)):
        is_hook = method.name.startswith(("on_", "setup", "teardown"))  # the trainer's
        if is_hook or re.fullmatch(r"_[a-z]\w*|__(getstate|reduce|exit)__", method.name):
            continue
        name, given = f"{owner}.{method.name}", method.args
        yield name, PRESENT
        defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
        parameters = [(one, f"place {n}", defaults[n]) for n, one in enumerate(given.args)][1:]
        parameters += [
            (one, "keyword", given.kw_defaults[n]) for n, one in enumerate(given.kwonlyargs)
        ]
        for one, how, default in parameters:
            yield (
                f"{name}({one.arg})",
                how + (f", default {ast.unparse(default)}" if default else ""),
            )
        if given.kwarg:
            yield f"{name}(**)", PRESENT


def test_the_sdk():
    trees = {path.stem: ast.parse(path.read_text()) for path in SDK.glob("*.py")}
    found = {}
    for module in (name for name in trees if name == "__init__" or not name.startswith("_")):
        (exported,) = (
            ast.literal_eval(one.value)
            for one in trees[module].body
            if isinstance(one, ast.Assign) and ast.unparse(one.targets[0]) == "__all__"
        )
        homes = {
            alias.name: one.module.rpartition(".")[2]
            for one in trees[module].body
            if isinstance(one, ast.ImportFrom)
            for alias in one.names
        }
        for name in exported:
            (made,) = (
                o for o in trees[homes.get(name, module)].body if getattr(o, "name", "") == name
            )
            found |= signatures(f"flopledger_sdk.{module}.{name}".replace(".__init__", ""), made)
    hold_to_snapshot("sdk", found)


def test_released_migrations_are_not_edited():
    def digest(*texts):
        code = re.sub(r"(?m)^--.*$", "", "\n".join(texts))
        return hashlib.sha256(" ".join(code.split()).encode()).hexdigest()[:16]

    found = {key: None for key in read_pinned("store") if key.startswith("the views")}
    found |= {f"migration {n:04}": digest(text) for n, text in schema.migrations().items()}
    by_name = [text for _, text in sorted(views.definitions().items())]
    found[f"the views of format {schema.format_version():04}"] = digest(*by_name)
    remedy = "Stores have run them as they were, so add a migration; for views, a comment will do."
    hold_to_snapshot("store", found, remedy)


@pytest.mark.system
def test_routes_and_metrics(store):
    paths = set(re.findall(r'"(/[a-z][\w/{}]*)"', sources("app/service", "ingest/otlp")))
    paths |= {key.split()[1] for key in read_pinned("service") if " /" in key}
    flags = "--roles=receiver,analysis,sql,alerts", "--gpu=H100", "--flops-per-token=1e9"
    running = [one | {"tokens": 1e6} for one in worked_example()[:10]]
    with (
        Inbox() as inbox,
        Service(store, *flags, f"--webhook={inbox.url}", write_token="w") as service,
    ):
        found = {
            f"{method} {path}": PRESENT
            for path in paths
            for method in ("GET", "POST")
            if service.http.request(method, service.otlp_url + path).status not in (404, 405)
        }
        service.send(events_request(running))
        service.catch_up()

        def page():
            text = service.get(f"{service.otlp_url}/metrics").data.decode()
            return "flopledger_alerts_last_success" in text and text

        text = wait_for(page, "the alerts' first evaluation")
    for name, kind in re.findall(r"(?m)^# TYPE (flopledger_\w+) (\w+)", text):
        if not name.endswith("_created"):
            sample = re.search(rf"(?m)^{name}(?:\{{(.*)\}})? ", text)
            found[name] = kind
            found[f"{name} labels"] = sample and ",".join(re.findall(r'(\w+)="', sample[1] or ""))
    hold_to_snapshot("service", found)
