"""The frame around every page."""

from collections.abc import Callable
from importlib import resources

import streamlit as st

from flopledger.dashboards.markup import chip, stylesheet, tag
from flopledger.dashboards.pages import pages, sql_editor
from flopledger.dashboards.pages.drawing import draw, guarded
from flopledger.dashboards.pages.site import Site
from flopledger.dashboards.palette import BLUE
from flopledger.dashboards.views import Views

PAGES: dict[str, Callable[[Site, Views], None]] = {
    "Fleet": pages.fleet_page,
    "Jobs": pages.jobs_page,
    "Job": pages.job_page,
    "Stragglers": pages.stragglers_page,
    "Nodes": pages.nodes_page,
    "Cost": pages.cost_page,
    "Compare": pages.compare_page,
    "Alerts": pages.alerts_page,
    "SQL": sql_editor.sql_page,
    "Sources": pages.sources_page,
}
OPTIONS = {
    "browser.gatherUsageStats": False,
    "client.showErrorDetails": "none",
    "client.showErrorLinks": False,
    "client.toolbarMode": "viewer",
    "global.disableWidgetStateDuplicationWarning": True,
    "logger.level": "warning",
    # A full collection after every page would delay the next click.
    "runner.postScriptGC": False,
    "server.fileWatcherType": "none",
    "server.headless": True,
    "server.maxUploadSize": 1,
    "theme.baseFontSize": 15,
    "theme.light.primaryColor": BLUE,
    "theme.dark.primaryColor": "#1A85D6",
}
_ASSETS = resources.files("flopledger.dashboards.pages")


def _asset(name: str) -> str:
    return _ASSETS.joinpath(name).read_text("utf-8")


def show(site: Site) -> None:
    st.set_page_config(layout="wide", page_icon=_asset("icon.svg"))
    st.logo(_asset("logo.svg"))

    def page(name: str) -> st.Page:
        def content() -> None:
            views = Views(site.store())
            if name == "Fleet" and views.is_empty():
                st.switch_page(every["Sources"])
            PAGES[name](site, views)

        path = name.lower()
        return st.Page(lambda: guarded(content), title=name, url_path=path, default=name == "Fleet")

    every = {name: page(name) for name in PAGES}
    current = st.navigation(list(every.values()), position="top")
    st.set_page_config(page_title=f"{current.title} · flopledger")
    st.html(f"{stylesheet()}<style>{_asset('frame.css')}</style>")
    with st.container(key="frame"):
        st.html(f"<script>{_asset('links.js')}</script>", unsafe_allow_javascript=True)
        if site.label:
            draw([tag("div", chip(site.label, "warn"), css="fl-site-label")])
    current.run()
