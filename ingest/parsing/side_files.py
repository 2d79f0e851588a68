"""Small JSON files that describe the jobs beside them."""

import json
from collections.abc import Mapping
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.facts import LOG_FACTS, Kind
from flopledger.core.frames import Frames
from flopledger.core.redaction import without_secrets
from flopledger.ingest.reading import Reading


def settings_frames(reading: Reading, settings: Mapping[str, object]) -> Frames:
    reading.records = 1
    rows = [
        {"line": 1, "kind": Kind.SETTING.value, "name": name, "value": str(value)}
        for name, value in settings.items()
        if value
    ]
    return {LOG_FACTS: LOG_FACTS.from_rows(rows)}


def model_config(config: Mapping[str, Any], *, is_named: bool = False) -> str:
    """As JSON, without the paths, addresses and credentials that a config can hold."""
    name = config.get("_name_or_path") if is_named else None
    named = {"_name_or_path": without_secrets(str(name)[:2000])} if name else {}
    try:
        return json.dumps(_shape_only(config) | named, sort_keys=True)
    except RecursionError:
        raise InputError("JSON that is nested too deeply") from None


def _shape_only(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _shape_only(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.endswith("path") and not (isinstance(value, str | list) and _tells(key, value))
    }


def _tells(key: str, value: object) -> bool:
    text = f"{key}={value}"[:2000]
    return "/" in text or without_secrets(text) != text
