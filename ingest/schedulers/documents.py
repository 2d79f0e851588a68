"""The values in a file of JSON or YAML, be it one document, one a line, or several in a row."""

import re
from collections.abc import Iterator
from typing import Any

import orjson

from flopledger.core.errors import InputError
from flopledger.ingest.parsing.json_values import NotJsonError, json_at
from flopledger.ingest.reading import Reading
from flopledger.ingest.source import plain_line

_OPENING = re.compile(r"^[ \t]*[{\[]\s*[\"{\]}]", re.MULTILINE)
_FENCE = re.compile(r"^```\w*\r?$", re.MULTILINE)
# A prompt or one of the tool's warnings may stand above the document.
_MAX_LINES_ABOVE = 5


def json_start(text: str) -> int | None:
    opening = _OPENING.search(text[:8192])
    above = text[: opening.start()].strip() if opening else ""
    is_yaml = re.search(r"(?m)^(- )?(apiVersion|kind|metadata|items):", above)
    if not opening or is_yaml or above.count("\n") >= _MAX_LINES_ABOVE:
        return None
    return opening.start()


def documents(reading: Reading) -> Iterator[Any]:
    text = _FENCE.sub("", plain_line(reading.source.read_text()))
    start = json_start(text)
    return _yaml(text) if start is None else _json(text, start, reading)


def _json(text: str, at: int, reading: Reading) -> Iterator[Any]:
    try:
        yield orjson.loads(text[at:])
        return
    except orjson.JSONDecodeError:
        pass
    content, is_first = re.compile(r"\S"), True
    while found := content.search(text, at):
        try:
            value, at = json_at(text, found.start())
        except NotJsonError as error:
            if is_first:
                raise
            reading.skip(text.count("\n", 0, found.start()) + 1, error.reason)
            if (at := text.find("\n{", found.start())) < 0:
                return
        else:
            is_first = False
            yield value


def _yaml(text: str) -> Iterator[Any]:
    import yaml  # most reports read none

    class Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
        pass

    # Times stay text, as they are in JSON.
    Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
    Loader.add_constructor("tag:yaml.org,2002:value", lambda _, node: node.value)
    text = re.sub(r"\A\s*[$>%] .*", "", text)
    try:
        for document in yaml.load_all(text, Loader):
            if "*" in text:
                _check_size(document, 10 * len(text))
            yield document
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        raise InputError(f"not YAML: {problem}", mark and mark.line + 1) from None


def _check_size(document: Any, most_values: int) -> None:
    """An alias repeats its anchor, so a few lines can stand for a loop, or for billions."""
    pending = [document]
    while pending:
        value = pending.pop()
        if not isinstance(value, dict | list):
            continue
        pending += value.values() if isinstance(value, dict) else value
        if (most_values := most_values - len(value)) < 0:
            raise InputError("YAML whose aliases repeat without end")
