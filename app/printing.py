"""What a command answers, on standard output: JSON, or text that fits the terminal."""

import shutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

import click
import orjson

from flopledger.dashboards.wording import printable_json

_MIN_WIDTH, _MAX_WIDTH = 60, 100


def text_width(with_no_terminal: int = _MAX_WIDTH) -> int:
    columns = shutil.get_terminal_size((with_no_terminal, 0)).columns
    return min(max(columns, _MIN_WIDTH), _MAX_WIDTH)


def print_json(document: Mapping[str, Any]) -> None:
    encoded = orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_UTC_Z)
    click.echo(printable_json(encoded))


def print_document(document: Mapping[str, Any], as_json: bool, as_text: Callable[..., str]) -> None:
    """`as_text` takes the keyword `width`."""
    if as_json:
        print_json(document)
        return
    text = as_text(width=text_width())
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(text.encode(encoding, "replace").decode(encoding))
