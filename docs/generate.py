"""Write docs/reference/ from the code: make docs"""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import click
import msgspec

from flopledger.alerts.receivers import RECEIVERS
from flopledger.alerts.receivers.base import Receiver
from flopledger.alerts.rules import RULES
from flopledger.alerts.rules.own import OwnRule
from flopledger.app.cli import main
from flopledger.app.cli.flags import job_flags, mfu_flags, store_flag
from flopledger.app.cli.settings import config_flag
from flopledger.sql import views

FOLDER = Path(__file__).parent / "reference"
_NOTICE = "<!-- Written by docs/generate.py. Change the code, and run `make docs`. -->"
_COLUMN = re.compile(r"^ +`?(\w+)`? (.+?) COMMENT '(.*)',?$", re.MULTILINE)
_VIEW = re.compile(r"\(\n(.*?)\n\) COMMENT '(.*?)'\nAS\b", re.DOTALL)
_SETTINGS = """\
A flag outranks the environment, and the environment outranks the settings file.

## The settings file

It is TOML: the file that `--config` names, or else `~/.config/flopledger.toml`.
A key is the name of a [flag](commands.md). At the top of the file it serves every command that has
that flag, and under a command's name only that command. An unknown key is an error.

```toml
price = 2.50
tz = "Europe/Zurich"

[serve]
retention-days = 90
```

| List of tables | Holds |
|---|---|
| `[[alert_rule]]` | A [rule's settings](#alert-rules), or a rule of your own |
| `[[alert_receiver]]` | A [receiver](#alert-receivers) |
| `[[custom_gpu]]` | [A GPU's peaks](../mfu.md#peaks) |
| `[[log_pattern]]` | [Your own log line](../formats.md#your-own-log-line) |

## The environment

[The collector](../collector.md#its-variables), [the SDK](../sdk.md#environment),
[the store](../store.md) and [the limits](../limits.md) have variables of their own.
These set flags:\
"""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([c.replace("|", r"\|") for c in r] for r in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _commands(group: click.Group, prefix: str = "") -> Iterator[tuple[str, click.Command]]:
    for name, command in sorted(group.commands.items()):
        if isinstance(command, click.Group):
            yield from _commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def _flag_rows(command: click.Command) -> list[tuple[str, str]]:
    context = click.Context(command)
    records = (one.get_help_record(context) for one in command.params if one.opts[0][0] == "-")
    # Markdown would take the text between two dollar signs for mathematics.
    return [
        (f"`{flag}`", re.sub(r"\$\w+", r"`\g<0>`", " ".join(text.split())))
        for flag, text in filter(None, records)
    ]


def _shared_flags() -> dict[str, list[tuple[str, str]]]:
    def rows(add_flags: Callable[[click.Command], click.Command]) -> list[tuple[str, str]]:
        return sorted(_flag_rows(add_flags(click.Command(""))))

    of_mfu = rows(mfu_flags)
    return {
        "the flags for MFU": of_mfu,
        "the flags for inputs": [row for row in rows(job_flags) if row not in of_mfu],
        "--store": rows(store_flag),
        "--config": rows(config_flag),
    }


def _prose(text: str | None) -> Iterator[str]:
    for paragraph in filter(None, inspect.cleandoc(text or "").split("\n\n")):
        is_verbatim = paragraph.startswith("\b")
        yield f"```text{paragraph[1:]}\n```" if is_verbatim else " ".join(paragraph.split())


def _anchor(heading: str) -> str:
    return heading.lower().replace(" ", "-")


def commands() -> Iterator[str]:
    yield "# Commands"
    found, shared = dict(_commands(main)), _shared_flags()
    yield _table(
        ("Command", "Does"),
        ((f"[`{n}`](#{_anchor(n)})", c.get_short_help_str(100)) for n, c in found.items()),
    )
    for name, command in found.items():
        pieces = command.collect_usage_pieces(click.Context(command))
        yield f"## {name}"
        yield f"Usage: `{' '.join(('flopledger', name, *pieces))}`"
        yield from _prose(command.help)
        rows = _flag_rows(command)
        taken = [title for title, flags in shared.items() if set(flags) <= set(rows)]
        if own := [row for row in rows if not any(row in shared[title] for title in taken)]:
            yield _table(("Flag", "Meaning"), own)
        if links := [f"[{title}](#{_anchor(title)})" for title in taken]:
            yield f"Shared flags: {', '.join(links)}."
        yield from _prose(command.epilog)
    yield "## Shared flags"
    for title, flags in shared.items():
        yield f"### {title[0].upper()}{title[1:]}"
        yield _table(("Flag", "Meaning"), flags)


def _defaults(kind: type[msgspec.Struct], skipped: Iterable[str] = ()) -> str:
    def stated(field: msgspec.structs.FieldInfo) -> str:
        if field.required:
            return f"`{field.name}` (required)"
        return f"`{field.name} = {msgspec.json.encode(field.default).decode()}`"

    fields = msgspec.structs.fields(kind)
    return ", ".join(stated(field) for field in fields if field.name not in {"name", *skipped})


def settings() -> Iterator[str]:
    yield "# Settings"
    yield _SETTINGS
    users: dict[tuple[str, str], list[str]] = {}
    for name, command in _commands(main):
        for one in (one for one in command.params if one.envvar):
            users.setdefault((str(one.envvar), one.opts[0]), []).append(name)
    yield _table(
        ("Variable", "Flag", "Commands"),
        ((f"`{v}`", f"`{flag}`", ", ".join(names)) for (v, flag), names in sorted(users.items())),
    )
    yield "## Alert rules"
    yield "[Alerts](../alerts.md#rules) says what each setting means. Times are in seconds."
    rules = {f"`{name}`": kind for name, kind in RULES.items()} | {"Your own": OwnRule}
    yield _table(("`name`", "Defaults"), ((name, _defaults(kind)) for name, kind in rules.items()))
    yield "## Alert receivers"
    common = [name for name in Receiver.__struct_fields__ if name != "url"]
    yield f"Each has a `name`, by default its `type`, and {_defaults(Receiver, ['url'])}."
    yield _table(
        ("`type`", "Its own settings"),
        ((f"`{name}`", _defaults(kind, common)) for name, kind in RECEIVERS.items()),
    )


def _view(name: str) -> tuple[str, list[tuple[str, str, str]]]:
    """Its comment and its columns."""
    text = views.definitions()[name].replace("\\'", "'").replace("''", "'")
    head = _VIEW.search(text)
    if not head or len(columns := _COLUMN.findall(head[1])) != len(head[1].split("\n")):
        raise ValueError(f"the view {name} needs a comment, and a commented column on each line")
    return head[2], [(f"`{column}`", kind, comment) for column, kind, comment in columns]


def sql_views() -> Iterator[str]:
    yield "# Views"
    yield "[SQL](../sql.md) says how to query them. A type that ends in `?` can be null."
    found = {name: _view(name) for name in views.public_views()}
    yield _table(("View", "Holds"), ((f"[`{n}`](#{n})", text) for n, (text, _) in found.items()))
    for name, (text, columns) in found.items():
        yield f"## {name}"
        yield f"{text.rstrip('.')}."
        yield _table(
            ("Column", "Type", "Meaning"),
            ((c, re.sub(r"^Nullable\((.*)\)$", r"\1?", kind), says) for c, kind, says in columns),
        )


def pages() -> dict[Path, str]:
    parts = {"commands": commands(), "settings": settings(), "views": sql_views()}
    return {
        FOLDER / f"{name}.md": "\n\n".join([_NOTICE, *blocks]) + "\n"
        for name, blocks in parts.items()
    }


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page, encoding="utf-8")
