"""An embedded store's folder: who holds it, and where others can reach a service that does."""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from flopledger.core.errors import StoreError

MARKER_FILE = "flopledger-store.json"
SERVICE_FILE = "service.json"
LOCK_FILE = "lock"


@dataclass(frozen=True)
class Service:
    sql_url: str | None = None
    otlp_url: str | None = None
    read_token: str | None = field(default=None, repr=False)
    write_token: str | None = field(default=None, repr=False)
    ca_file: str | None = None


@contextmanager
def hold(folder: Path) -> Iterator[None]:
    """Only the holder announces a service, so an announcement goes when the holder changes."""
    with (folder / LOCK_FILE).open("a") as lock:
        # `running_service` takes the lock for an instant, so one refusal proves nothing.
        for pause_s in (0, 0.02, 0.1):
            time.sleep(pause_s)
            if _try_lock(lock.fileno(), fcntl.LOCK_EX):
                break
        else:
            raise StoreError(f"the store {folder} is in use by another process")
        (folder / SERVICE_FILE).unlink(missing_ok=True)
        try:
            yield
        finally:
            (folder / SERVICE_FILE).unlink(missing_ok=True)


def announce_service(location: str, service: Service) -> None:
    """Call it with the store open. A server's URL has no folder, and needs no announcement."""
    if not Path(location).is_dir():
        return
    path = Path(location) / SERVICE_FILE
    draft = path.with_suffix(".new")
    try:
        draft.unlink(missing_ok=True)
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            json.dump(asdict(service), file)
        draft.replace(path)
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error.strerror}") from None


def running_service(location: str) -> Service | None:
    """None also when the file was left by a service that has died."""
    path = Path(location) / SERVICE_FILE
    try:
        if not path.exists():
            return None
        with path.with_name(LOCK_FILE).open("rb") as lock:
            if _try_lock(lock.fileno(), fcntl.LOCK_SH):
                return None
        stated = json.loads(path.read_bytes())
        values = {one.name: stated.get(one.name) for one in fields(Service)}
        if not all(isinstance(value, str | None) for value in values.values()):
            raise ValueError
        return Service(**values)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StoreError(
            f"cannot read {path}: {error.strerror}. To read a store that another user serves, "
            "give the URL of its SQL port as --store"
        ) from None
    except (ValueError, AttributeError):
        raise StoreError(f"{path} is damaged; restart `flopledger serve`") from None


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
