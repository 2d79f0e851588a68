"""Write `released/format-N.tar.xz`: a store, its backup, an agent's state and the SDK's file.

`make released-files` runs it, once for each new format. All of its data is simulated.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from flopledger.app.analysis import shelf
from flopledger.ingest.agent.logs import Logs
from flopledger.ingest.agent.state import open_state
from flopledger.sql import schema
from flopledger.sql.capacity import take_snapshot
from flopledger.sql.store import open_store
from flopledger.sql.views import public_views

from alert_support import Inbox
from live import FLOPLEDGER, Service, events_request, metrics_request, point, wait_for
from released_files import FOLDER, contents_of, tables_of
from samples import SAMPLES, TEXT_SAMPLES, megatron
from support import ROOT, T0, event, run, worked_example, write, write_events

# The store keeps its inputs' paths, so they must be the same whoever runs this.
WORK = Path("/tmp/flopledger-sample")
INPUTS, PACKED = WORK / "inputs", WORK / "packed"
STORE = PACKED / "store"
SIMULATED = (
    *("--gpus=8", "--layout=fsdp", "--steps=40", "--traced=1:12", "--checkpoint-every=10"),
    *("--fault=slow_rank:rank=3,size=0.3", "--fault=gpu_fault:rank=5,step=27"),
)
SETTINGS = """
[[alert_rule]]
name = "Sample"
sql = "SELECT 'j' AS job_id, 'A sample.' AS summary"
"""


def flopledger(*arguments):
    subprocess.run([*FLOPLEDGER, *map(str, arguments)], check=True)


def write_inputs():
    for number, (name, data) in enumerate(SAMPLES):
        path = INPUTS / f"{name}-{number}" / "rank_0"
        path.parent.mkdir(parents=True)
        path.write_bytes(data)
    flopledger("simulate", INPUTS / "simulated", *SIMULATED)
    earlier = [event("start", -(10**6), "6000", gpus=8), event("end", 200 - 10**6, "6000")]
    write_events(INPUTS / "earlier/events.csv", earlier)
    write(INPUTS / "earlier/slurm-6000.out", "\n".join(megatron(from_s=-(10**6)).lines) + "\n")
    # Enough finished jobs for some to be analysed in bulk.
    rows = (
        f"{5000 + n}|COMPLETED|2026-05-02T10:00:00|2026-05-02T11:{n % 60:02}:00|gres/gpu=8|s{n}\n"
        for n in range(80)
    )
    write(INPUTS / "week/sacct.txt", "JobID|State|Start|End|AllocTRES|NodeList\n" + "".join(rows))


def serve():
    flags = "--roles=receiver,analysis,sql,alerts", "--retention-days=0", "--analysis-interval-s=1"
    flags += (f"--config={write(WORK / 'settings.toml', SETTINGS)}",)
    with (
        Inbox() as inbox,
        Service(STORE, *flags, f"--webhook={inbox.url}", log_path=WORK / "log") as service,
    ):
        service.send(events_request(worked_example()))
        labels = {"UUID": "GPU-live", "gpu": "0", "Hostname": "live1"}
        readings = [point("DCGM_FI_DEV_POWER_USAGE", T0 + n, 600.0, **labels) for n in range(5)]
        sliced = labels | {
            "UUID": "GPU-cut",
            "gpu": "1",
            "GPU_I_ID": "1",
            "GPU_I_PROFILE": "3g.40gb",
        }
        readings.append(point("DCGM_FI_PROF_SM_ACTIVE", T0, 0.5, **sliced))
        service.send(metrics_request(readings))
        assert service.post("/v1/logs", b"\xff").status == 400
        silence = "--host=n9", "--reason=A sample", "--for=1h"
        flopledger("alerts", "silence", *silence, "--store", STORE)
        delivered = "SELECT 1 FROM alerts WHERE alertname = 'Sample' AND delivered > 0"
        wait_for(lambda: service.rows(delivered), "an alert")
        wait_for(lambda: service.rows_now("SELECT 1 FROM rejections"), "the rejection")


def settle_and_back_up():
    with open_store(str(STORE)) as store:
        take_snapshot(store)
        tables = tables_of(store)
        for table in tables:
            store.command(f"OPTIMIZE TABLE {table} FINAL")
        if empty := [t for t in tables if store.frame(f"SELECT 1 FROM {t} LIMIT 1").is_empty()]:
            sys.exit(f"Give this script an input that fills {', '.join(empty)}.")
        for table in tables:
            _refuse_private(str(store.frame(f"SELECT * FROM {table}").rows()).encode(), table)
        replaced = store.frame("SELECT path FROM system.parts WHERE NOT active")
        held = {"tables": tables, "views": public_views(), "contents": contents_of(store, tables)}
    # The engine would delete them minutes later.
    for (path,) in replaced.rows():
        shutil.rmtree(path, ignore_errors=True)
    flopledger("backup", PACKED / "backup.zip", "--store", STORE)
    return held


def write_agent_state():
    """It has read a log, and has not delivered it."""
    log = write(WORK / "train.log", "\n".join(megatron(from_s=10**6).lines) + "\n")
    with open_state(PACKED / "agent") as state:
        state.save(Logs.name, {"host": "login1"})
        Logs(state, [str(log)], dict, "UTC").poll()
        return state.load(Logs.name)


def _refuse_private(data, where):
    host = socket.gethostname()
    for text in (str(ROOT), f"{Path.home()}/", sys.prefix, *[host] * (len(host) > 4)):
        if text.encode() in data:
            sys.exit(f"{where} holds {text!r}, which is of this machine.")


def _anonymous(entry):
    path = PACKED / entry.name
    _refuse_private(path.read_bytes() if entry.isfile() else entry.linkname.encode(), entry.name)
    entry.uid, entry.gid, entry.uname, entry.gname, entry.mtime = 0, 0, "", "", int(entry.mtime)
    return entry


def main():
    archive = FOLDER / f"format-{schema.format_version():03}.tar.xz"
    if archive.exists():
        sys.exit(f"{archive.name} exists. Delete it first, unless its format has been released.")
    os.environ |= {"LOGNAME": "operator", "TZ": "UTC", "XDG_CONFIG_HOME": str(WORK)}
    time.tzset()
    WORK.mkdir()
    try:
        write_inputs()
        shelf.FEWEST_JOBS = 1  # so that a small store has jobs on the shelf
        # Apart, because the samples' undated telemetry could be any job's, and keeps all off it.
        for folder in (INPUTS / "earlier", INPUTS):
            result = run("import", folder, "--store", STORE, "--tz=UTC", "--price=2.5")
            assert result.exit_code == 0, result.stderr
        serve()
        held = settle_and_back_up() | {"agent": write_agent_state()}
        write(PACKED / "sdk/rank-0.jsonl", TEXT_SAMPLES["sdk"])
        write(PACKED / "held.json", json.dumps(held, indent=1))
        with tarfile.open(WORK / archive.name, "w:xz", preset=9) as files:
            for path in sorted(PACKED.iterdir()):
                files.add(path, path.name, filter=_anonymous)
        shutil.move(WORK / archive.name, archive)
    finally:
        shutil.rmtree(WORK)
    print(f"Wrote {archive.name}, of {archive.stat().st_size / 1000:,.0f} kB.")


if __name__ == "__main__":
    main()
