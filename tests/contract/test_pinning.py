"""The snapshots' own checks can fail."""

import json

import pytest

import pinning


@pytest.fixture(autouse=True)
def snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(pinning, "FOLDER", tmp_path)
    monkeypatch.delenv(pinning.UPDATE_VARIABLE, raising=False)
    path = tmp_path / "part.json"
    path.write_text(json.dumps({"a": "number"}))
    return path


@pytest.mark.parametrize("is_updating", [False, True])
@pytest.mark.parametrize(
    ("found", "message"),
    [({"b": "number"}, "a: it is gone"), ({"a": "string"}, "it was number, and is now string")],
)
def test_a_removal_or_change_fails_and_is_never_pinned(
    snapshot, monkeypatch, found, message, is_updating
):
    monkeypatch.setenv(pinning.UPDATE_VARIABLE, "1" * is_updating)
    with pytest.raises(pytest.fail.Exception, match=message):
        pinning.hold_to_snapshot("part", found)
    assert json.loads(snapshot.read_text()) == {"a": "number"}


def test_an_addition_fails_until_it_is_pinned(snapshot, monkeypatch):
    found = {"a": None, "b": "string"}
    with pytest.raises(pytest.fail.Exception, match="make pin"):
        pinning.hold_to_snapshot("part", found)
    monkeypatch.setenv(pinning.UPDATE_VARIABLE, "1")
    pinning.hold_to_snapshot("part", found)
    assert json.loads(snapshot.read_text()) == {"a": "number", "b": "string"}
