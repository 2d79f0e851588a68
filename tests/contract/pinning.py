"""Hold a part of the public contract to its snapshot in `pinned/`."""

import json
import os
from pathlib import Path

import pytest

FOLDER = Path(__file__).with_name("pinned")
UPDATE_VARIABLE = "FLOPLEDGER_TEST_PIN"


def read_pinned(name):
    path = FOLDER / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def hold_to_snapshot(name, found, remedy="Keep it working, and add the new beside it."):
    """`found` maps each promise to its terms. Terms of None were not seen, and match any."""
    pinned = read_pinned(name)
    broken = [f"{key}: it is gone" for key in pinned if key not in found]
    broken += [
        f"{key}: it was {terms}, and is now {found[key]}"
        for key, terms in pinned.items()
        if terms is not None and found.get(key) not in (None, terms)
    ]
    if broken:
        lines = ["A release promised these:", *broken, f"{remedy} See docs/compatibility.md."]
        pytest.fail("\n".join(lines), pytrace=False)
    if not (new := sorted(found.keys() - pinned.keys())):
        return
    if not os.environ.get(UPDATE_VARIABLE):
        lines = ["These are new. If the names will do for good, run `make pin`.", *new]
        pytest.fail("\n".join(lines), pytrace=False)
    kept = pinned | {key: found[key] for key in new}
    (FOLDER / f"{name}.json").write_text(json.dumps(kept, indent=0, sort_keys=True) + "\n")


def json_keys(value, path):
    """The path and JSON type of all that is in `value`. The items of a list share a path."""
    kinds = {bool: "boolean", str: "string", dict: "object", list: "array", type(None): None}
    found = {path: kinds.get(type(value), "number")}
    parts = [(f"{path}[]", item) for item in value or [None]] if isinstance(value, list) else []
    if isinstance(value, dict):
        parts = [(f"{path}.{key}", item) for key, item in value.items()]
    for at, part in parts:
        for key, kind in json_keys(part, at).items():
            found[key] = found.get(key) or kind
    return found
