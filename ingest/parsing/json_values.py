"""JSON as it is saved: one object, one on each line, or several values in a row."""

import json
from collections.abc import Iterator
from typing import Any

import orjson

from flopledger.core.errors import InputError
from flopledger.ingest.parsing.tables import is_prompt_or_fence
from flopledger.ingest.reading import Reading
from flopledger.ingest.source import Source

_DECODER = json.JSONDecoder(strict=False)


class NotJsonError(InputError):
    def __init__(self, error: json.JSONDecodeError) -> None:
        self.reason = f"not JSON at column {error.colno}: {error.msg}"
        self.line, self.at = error.lineno, error.pos
        super().__init__(self.reason, self.line if "\n" in error.doc else None)


def json_at(text: str, at: int) -> tuple[Any, int]:
    """The value that begins there, and where it ends. It may hold NaN, as Python writes it."""
    try:
        value, end = _DECODER.raw_decode(text, at)
        json.dumps(value, ensure_ascii=False).encode()  # half a surrogate pair cannot be stored
    except json.JSONDecodeError as error:
        raise NotJsonError(error) from None
    except (RecursionError, ValueError):
        raise InputError("JSON that is nested too deeply, or holds a broken value") from None
    return value, end


def json_value(text: str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        value, end = json_at(text, len(text) - len(text.lstrip()))
    if rest := text[end:].lstrip():
        raise NotJsonError(json.JSONDecodeError("Extra data", text, len(text) - len(rest)))
    return value


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json_value(text), dict):
        raise InputError("not a JSON object")
    return value


def json_lines(reading: Reading) -> Iterator[tuple[int, str]]:
    """Each line that should hold a record, with its number."""
    for line, text in reading.source.lines():
        if text.startswith("{") or (text.strip() and not is_prompt_or_fence(text.strip())):
            yield line, text


def is_json_with(source: Source, *keys: str) -> bool:
    head = source.head_text
    return head.lstrip().startswith("{") and all(f'"{key}"' in head for key in keys)
