import errno
import itertools
import json
import random
import shutil
import signal
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor, wait

import polars as pl
import pytest

from flopledger.app import reporting
from flopledger.core.errors import StoreError
from flopledger.sql import archive, schema, snapshots
from flopledger.sql.expiry import RETENTION_STATE, set_retention
from flopledger.sql.publishing import read_state, write_state
from flopledger.sql.store import open_store
from flopledger.sql.write_gate import WRITES

from live import Service, events_request, wait_for
from support import event, report, run, steps, worked_example, write, write_events

DEFINITIONS = "SELECT name, create_table_query FROM system.tables WHERE database = 'flopledger'"
POINTER = "SELECT fingerprint FROM result_pointers FINAL WHERE job_id = 'tie'"


def succeed(*arguments):
    result = run(*arguments)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def refusal(*arguments):
    result = run(*arguments)
    assert result.exit_code == 1, result.output
    return result.stderr


def names_in(folder):
    return {path.name for path in folder.glob("*")}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A store that no service holds, and its backup."""
    folder = tmp_path_factory.mktemp("saved")
    store, file = folder / "store", folder / "backup.zip"
    succeed("import", write_events(folder / "events.csv", worked_example()), "--store", store)
    with open_store(str(store)) as opened:
        set_retention(opened, 7)
        opened.command("SYSTEM STOP MERGES")
        # Only the order of their parts tells these apart, and the tenth sorts before the second.
        for fingerprint in range(12):
            row = {"job_id": ["tie"], "run": [1], "fingerprint": [fingerprint]}
            opened.insert("result_pointers", pl.DataFrame(row))
        opened.command("INSERT INTO analysis_state (name, value) VALUES ('a', ''), ('gone', '')")
        opened.command("SYSTEM START MERGES analysis_state")
        opened.command("DELETE FROM analysis_state WHERE name = 'gone'")
        with pytest.MonkeyPatch.context() as patch:
            # The engine stays up, so that no merge settles the order first.
            patch.setattr("flopledger.app.backups._take", lambda _, to: take(opened, to))
            succeed("backup", file, "--store", store)
    return store, file


def take(opened, snapshot):
    snapshots.take(opened._client, snapshot)


def rewritten(file, to, **changes):
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(to, "w") as new:
        for name in old.namelist():
            body = old.read(name)
            new.writestr(name, json.dumps(json.loads(body) | changes) if "/" not in name else body)
    return to


def test_a_restored_store_is_the_same_store(saved, tmp_path):
    store, file = saved
    (tmp_path / "disk" / "lost+found").mkdir(parents=True)
    assert "is whole" in succeed("restore", "--check", file, "--store", tmp_path / "unused")
    succeed("restore", file, "--store", tmp_path / "disk")
    seen = []
    for one in (store, tmp_path / "disk"):
        with open_store(str(one)) as opened:
            seen.append(dict(opened.frame(DEFINITIONS).iter_rows()))
            assert opened.frame(POINTER).item() == 11
            assert read_state(opened)[RETENTION_STATE] == "7"
            assert "gone" not in opened.frame("SELECT name FROM analysis_state")["name"]
    assert seen[0] == seen[1]
    (job,) = report("--store", tmp_path / "disk")["jobs"]
    assert job["goodput"] == pytest.approx(0.4673, abs=1e-4)
    assert names_in(tmp_path) == {"disk"}
    assert file.stat().st_mode & 0o077 == 0


def test_all_that_was_acknowledged_before_a_backup_is_restored_once(tmp_path):
    store, file = tmp_path / "store", tmp_path / "backup.zip"
    acknowledged, stopping = [], threading.Event()

    def keep_sending(job):
        service.send(events_request([event("start", 0, job=job, gpus=8)]))
        for first in itertools.islice(itertools.count(1, 5), 2000):
            batch = [one | {"job": job} for one in steps(first, first + 4, first * 10)]
            for _ in range(1 + first % 2):  # as a sender that missed the answer does
                service.send(events_request(batch))
            acknowledged.extend((job, one["step"]) for one in batch)
            if stopping.wait(0.02):
                return

    roles = ("--roles", "receiver,analysis,sql", "--analysis-interval-s", 1)
    with (
        Service(store, *roles, write_token="writer", read_token="reader") as service,
        ThreadPoolExecutor(3) as pool,
    ):
        senders = [pool.submit(keep_sending, job) for job in "abc"]
        try:
            wait_for(lambda: len(acknowledged) > 60, "ingest")
            before = set(acknowledged)
            succeed("backup", file, "--store", store)
            count = len(acknowledged)
            wait_for(lambda: len(acknowledged) > count, "ingest to go on")
        finally:
            stopping.set()
        for sender in senders:
            sender.result()
        assert not names_in(store / "snapshots")
        check_who_may_ask(service, tmp_path)
        check_that_a_killed_backup_is_cleared_away(service)
        assert "it holds a store" in refusal("restore", file, "--store", store)
        assert len(service.rows("SELECT step FROM steps")) == len(acknowledged)
    succeed("restore", file, "--store", tmp_path / "new")
    # Any import also analyses what the backup's last pass had not reached.
    other = write_events(tmp_path / "other.csv", [event("start", 0, job="z", gpus=1)])
    succeed("import", other, "--store", tmp_path / "new")
    with open_store(str(tmp_path / "new")) as opened:
        restored = opened.frame("SELECT job_id, step FROM steps").rows()
    assert len(restored) == len(set(restored))
    assert before <= set(restored) < set(acknowledged)


def check_who_may_ask(service, tmp_path):
    with snapshots.claimed(service.store) as snapshot:
        path = f"/v1/snapshots/{snapshot.name}"
        assert service.post(path, b"{}", Authorization="Bearer reader").status == 401
        assert names_in(snapshot) == {"claim"}
    assert service.post(path, b"{}").status == 400
    url = service.sql_url.replace("//", "//default:reader@")
    message = refusal("backup", tmp_path / "other.zip", "--store", url)
    assert "read token cannot" in message
    assert "reader@" not in message


def check_that_a_killed_backup_is_cleared_away(service):
    die = (
        "import os, sys; from flopledger.app.cli import main; from flopledger.sql import archive; "
        "archive._copy = lambda *_: os.kill(os.getpid(), 9); main(sys.argv[1:])"
    )
    file = service.store.with_name("killed.zip")
    command = [sys.executable, "-c", die, "backup", file, "--store", service.store]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    assert not file.exists()
    (draft,) = file.parent.glob("killed.zip.*.partial")
    assert "cut short" in refusal("restore", draft, "--store", file.with_name("never"))
    wait_for(lambda: not names_in(service.store / "snapshots"), "the snapshot to go")


def test_a_full_disk_leaves_no_backup_and_no_snapshot(saved, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    store, _ = saved
    write(store / "snapshots" / ("0" * 32) / "claim", "")  # of a backup that died with its service
    monkeypatch.setattr(archive, "_copy", full)
    message = refusal("backup", tmp_path / "b.zip", "--store", store)
    assert "No space left on device; no backup was made" in message
    assert not names_in(tmp_path) | names_in(store / "snapshots")


def test_a_backup_replaces_no_file_and_makes_no_store(saved, tmp_path):
    store, _ = saved
    kept = write(tmp_path / "kept.zip", "mine")
    assert "never replaces" in refusal("backup", kept, "--store", store)
    assert "no folder" in refusal("backup", tmp_path / "no" / "b.zip", "--store", store)
    assert "no store" in refusal("backup", tmp_path / "b.zip", "--store", tmp_path / "absent")
    assert (names_in(tmp_path), kept.read_text()) == ({"kept.zip"}, "mine")


@pytest.mark.parametrize("command", ["backup", "restore"])
def test_a_server_is_sent_to_its_own_statement(command, tmp_path):
    message = refusal(command, tmp_path / "b.zip", "--store", "http://me:secret@127.0.0.1:1/db")
    assert f"{command.upper()} DATABASE" in message
    assert "secret" not in message


@pytest.mark.parametrize("mine", ["notes.txt", "restoring/notes.txt"])
def test_a_folder_with_anything_in_it_is_left_alone(saved, tmp_path, mine):
    write(tmp_path / mine, "mine")
    assert "is not empty" in refusal("restore", saved[1], "--store", tmp_path)
    assert (len(names_in(tmp_path)), (tmp_path / mine).read_text()) == (1, "mine")


def test_a_restore_that_was_cut_short_is_no_store_and_can_be_run_again(saved, tmp_path):
    write(tmp_path / "lock", "")
    write(tmp_path / "restoring" / "tables" / "streams" / "all_1_1_0" / "data.bin", "half")
    with (
        pytest.raises(StoreError, match="has not finished"),
        open_store(str(tmp_path), create=True),
    ):
        pass
    succeed("restore", saved[1], "--store", tmp_path)
    assert succeed("sql", "SELECT job_id FROM jobs", "--store", tmp_path) == "job_id\nj\n"


def test_a_backup_that_is_not_whole_is_refused_and_leaves_no_store(saved, tmp_path):
    whole, bad, target = saved[1].read_bytes(), tmp_path / "bad.zip", tmp_path / "target"
    with zipfile.ZipFile(saved[1]) as opened:
        last = max(
            opened.infolist(), key=lambda entry: (bool(entry.file_size), entry.header_offset)
        )
    at = last.header_offset + 30 + len(last.filename)
    for body, cause in [
        (b"", "cut short"),
        (whole[: len(whole) // 2], "cut short"),
        (whole[:-1], "cut short"),
        (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], f"damaged at {last.filename}"),
        (b"job,time\n", "not a flopledger backup"),
    ]:
        bad.write_bytes(body)
        assert cause in refusal("restore", "--check", bad)
        assert cause in refusal("restore", bad, "--store", target)
        assert names_in(target) <= {"lock"}
    for changes, cause in [
        ({"format": schema.format_version() + 1}, "Upgrade flopledger"),
        ({"file_bytes": {"tables/streams/all_99_99_0/data.bin": 1}}, "it is missing"),
        ({"file_bytes": {"tables/streams/../../../outside": 1}}, "not as listed"),
        ({"definitions": ["DROP DATABASE flopledger"]}, "damaged at contents.json"),
        ({"definitions": []}, "does not define"),
    ]:
        assert cause in refusal("restore", rewritten(saved[1], bad, **changes), "--store", target)
        assert names_in(target) <= {"lock"}


def test_no_changed_byte_gives_other_rows(tmp_path):
    files = {f"tables/t/all_{n}_{n}_0/data.bin": bytes([n]) * 20 for n in (1, 2)}
    for name, body in files.items():
        write(tmp_path / name, body.decode())
    contents = snapshots.Contents(1, 0, [], dict.fromkeys(files, 20))
    archive.pack(tmp_path, contents, file := tmp_path / "small.zip", int)
    whole, noise, refused = file.read_bytes(), random.Random(0), 0
    for at, old in enumerate(whole):
        file.write_bytes(whole[:at] + bytes([old ^ noise.randrange(1, 256)]) + whole[at + 1 :])
        shutil.rmtree(tmp_path / "tables", ignore_errors=True)
        try:
            with archive.open_backup(file) as backup:
                backup.unpack(tmp_path, int)
        except StoreError:
            refused += 1
        else:
            assert backup.contents == contents
            assert {name: (tmp_path / name).read_bytes() for name in files} == files
    assert refused > len(whole) / 2


def test_a_snapshot_waits_for_a_write_and_holds_back_the_next():
    with WRITES.writing(), pytest.raises(StoreError, match="under way"), WRITES.closed(0.01):
        pass
    with reporting.temporary_store() as store, ThreadPoolExecutor(1) as pool:
        assert read_state(store) == {}
        with WRITES.closed():
            written = pool.submit(write_state, store, "a", 1)
            assert not wait([written], 0.3).done
        written.result(30)
        assert read_state(store) == {"a": "1"}
