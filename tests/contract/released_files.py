"""What each release stored, kept in `released/`, and how to tell that it is whole."""

import hashlib
import json
import tarfile
from pathlib import Path

FOLDER = Path(__file__).with_name("released")
ARCHIVES = sorted(FOLDER.glob("format-*.tar.xz"))
# Their rows expire by themselves, whatever the retention.
FLEETING_TABLES = ("changes", "rejections", "capacity_snapshots")
ANSWERS = {
    "jobs": "SELECT job_id, state, attempts, round(gpu_hours, 6), round(cost, 6) FROM jobs",
    "ledger": "SELECT job_id, entry, round(sum(gpu_seconds), 3) FROM ledger GROUP BY 1, 2",
    "findings": "SELECT finding_id, job_id, kind, ranks, hosts FROM findings",
    "gpus": "SELECT gpu, samples, round(power_w, 3), xids FROM gpus",
    "alerts": "SELECT alert_id, status, alertname, delivered FROM alerts",
    "alert_silences": "SELECT silence_id, host, reason FROM alert_silences",
}


def unpack(archive, folder):
    """`store/`, `backup.zip`, `agent/`, `sdk/`, and `held.json`, which says what they hold."""
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    return json.loads((folder / "held.json").read_text())


def expire_fleeting_rows(store):
    """As the engine will, so that a test does the same on any date."""
    for table in FLEETING_TABLES:
        store.command(f"TRUNCATE TABLE {table}")


def tables_of(store):
    """Each table's stored columns."""
    listing = store.frame(
        "SELECT table, groupArray(name) FROM system.columns WHERE database = currentDatabase() "
        "AND default_kind = '' AND table IN (SELECT name FROM system.tables "
        "WHERE database = currentDatabase() AND engine LIKE '%%MergeTree') GROUP BY 1 ORDER BY 1"
    )
    return dict(listing.rows())


def contents_of(store, tables):
    """A count and a digest of each table's rows, and the answers that must not move."""
    queries = {
        table: f"SELECT {', '.join(f'`{name}`' for name in columns)} FROM {table} "
        "SETTINGS final = 1"
        for table, columns in tables.items()
        if table not in (*FLEETING_TABLES, "schema_migrations")
    }
    queries |= {f"the view {view}": query for view, query in ANSWERS.items()}
    return {name: _digest(store.frame(query).rows()) for name, query in queries.items()}


def _digest(rows):
    lines = sorted(json.dumps(row, default=str) for row in rows)
    return f"{len(lines)} rows, {hashlib.sha256(''.join(lines).encode()).hexdigest()[:16]}"
