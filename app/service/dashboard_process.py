"""The dashboard's process. `dashboard_port.py` starts it, and gives it its orders on stdin."""

import json
import os
import sys
import threading


def _end_with_the_service() -> None:
    sys.stdin.buffer.read()
    os._exit(0)


def main() -> None:
    if not (orders := sys.stdin.buffer.readline()):
        return
    threading.Thread(target=_end_with_the_service, daemon=True).start()
    # Only now: it takes seconds, in which a killed service's port would stay taken.
    from flopledger.app.service.dashboard import serve_pages

    serve_pages(json.loads(orders))


if __name__ == "__main__":
    main()
