"""A store on a small tmpfs, in a mount namespace of the test's own."""

import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from senders import Load

from live import FLOPLEDGER, Service, wait_for
from support import worked_example, write_events

pytestmark = [pytest.mark.embedded, pytest.mark.system]


class Disk:
    def __init__(self, holder_pid, folder):
        self.folder = folder
        self.inside = ["nsenter", f"--target={holder_pid}", "-U", "-m", "--preserve-credentials"]
        self._ballast = Path(f"/proc/{holder_pid}/root{folder}/ballast")

    def fill(self):
        with suppress(OSError), self._ballast.open("ab", buffering=0) as ballast:
            for _ in range(300):
                ballast.write(bytes(2**20))

    def free(self):
        self._ballast.unlink()


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=256m tmpfs "$0" && echo mounted && exec cat'
    command, pipe = ["unshare", "-rm", "sh", "-c", script, folder], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user may not make a mount namespace")
        yield Disk(holder.pid, folder)


def test_senders_are_told_to_retry_and_all_is_stored_once_there_is_room(disk, tmp_path):
    store = disk.folder / "store"
    service = Service(store, "--analysis-interval-s", "0.5", log_path=tmp_path / "serve.log")
    service.program = program = [*disk.inside, *FLOPLEDGER]
    events = write_events(tmp_path / "events.csv", worked_example())

    def command(*arguments):
        line = [*program, *arguments, "--store", store]
        return subprocess.run(line, capture_output=True, text=True, timeout=120)

    def is_refused():
        disk.fill()  # merges go on freeing room
        return load.total("retries") > 20

    with service, Load(service) as load:
        load.wait_for_more("acknowledged")
        wait_for(is_refused, "refusals")
        disk.fill()
        refused = command("import", events)
        assert (refused.returncode, "disk is full" in refused.stderr) == (1, True), refused.stderr
        assert "disk is full" in service.log()
        assert service.rows_now("SELECT count() AS n FROM gpu_metrics")[0]["n"]
        disk.free()
        load.wait_for_more("acknowledged")

        disk.fill()
        service.stop(signal.SIGKILL)
        disk.fill()
        refused = command("import", events)
        assert (refused.returncode, "disk is full" in refused.stderr) == (1, True), refused.stderr
        disk.free()
        service.start()
        load.wait_for_more("acknowledged")
        load.assert_each_record_is_there_once()
        assert command("import", events).returncode == 0
        assert service.rows("SELECT round(goodput, 4) AS g FROM jobs WHERE job_id = 'j'") == [
            {"g": 0.4673}
        ]
    assert "Traceback" not in service.log()
