"""Serve the dashboard's pages on a socket that the service has opened."""

import logging
import socket
from collections.abc import Sequence
from functools import cache
from typing import Any

import streamlit as st
import uvicorn
from streamlit.web.bootstrap import load_config_options

from flopledger.app import comparing, doctor
from flopledger.app.service.access import BrowserGate
from flopledger.dashboards.pages.navigation import OPTIONS, show
from flopledger.dashboards.pages.site import Site
from flopledger.sql.connection import Client, Service, clickhouse_errors, service_client
from flopledger.sql.limits import Limits
from flopledger.sql.read_only import Reader
from flopledger.sql.store import Store


def _site(orders: dict[str, Any]) -> Site:
    @cache
    def client() -> Client:
        with clickhouse_errors("cannot reach the store"):
            made = service_client(Service(orders["sql_url"], read_token=orders["sql_token"]))
            made.database = str(made.command("SELECT currentDatabase()"))
        return made

    return Site(
        store=lambda: Store(client()),
        reader=cache(lambda: Reader(client(), Limits.from_environment())),
        checkup=doctor.check_up,
        freshness=doctor.check_sources,
        compare=comparing.compare_stored,
        label=orders["label"],
    )


def serve_pages(orders: dict[str, Any]) -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    site = _site(orders)

    def page() -> None:
        show(site)

    # The gate checks origins. Streamlit's own check would ask the internet for our address.
    unchecked = {"server.enableCORS": False, "server.enableXsrfProtection": False}
    load_config_options({**OPTIONS, **unchecked})
    gate = BrowserGate(
        st.App(page), orders["read_token"], orders["own_names"], orders["public_url"]
    )
    tls_files: Sequence[str | None] = orders["tls_files"] or (None, None)
    config = uvicorn.Config(
        gate,
        access_log=False,
        log_config=None,
        log_level="warning",
        server_header=False,
        ssl_certfile=tls_files[0],
        ssl_keyfile=tls_files[1],
    )
    uvicorn.Server(config).run([socket.socket(fileno=orders["descriptor"])])
