"""`flopledger`, killed with SIGKILL in the middle of a statement.

Usage: dying.py PATTERN NTH ARGUMENT..., where the pattern is for a statement or a table's name.
"""

import os
import re
import signal
import sys
import threading
import time

from flopledger.app.cli import main


def _die_soon():
    time.sleep(0.002)
    os.kill(os.getpid(), signal.SIGKILL)


def _watch(client_class, pattern, nth):
    matched = []

    def watching(method):
        def run(client, text, *arguments, **settings):
            matched.extend(re.findall(pattern, text)[:1])
            if len(matched) < nth:
                return method(client, text, *arguments, **settings)
            threading.Thread(target=_die_soon).start()
            method(client, text, *arguments, **settings)
            return threading.Event().wait()

        return run

    client_class.command = watching(client_class.command)
    client_class.raw_insert = watching(client_class.raw_insert)


if __name__ == "__main__":
    import clickhouse_connect

    get_client, watched = clickhouse_connect.get_client, set()

    def get_watched_client(**settings):
        client = get_client(**settings)
        if type(client) not in watched:
            watched.add(type(client))
            _watch(type(client), sys.argv[1], int(sys.argv[2]))
        return client

    clickhouse_connect.get_client = get_watched_client
    main(sys.argv[3:], prog_name="flopledger")
