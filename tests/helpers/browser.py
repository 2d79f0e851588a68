"""Drive the dashboard in a real Chromium, found on the PATH."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

PAGES = ("", "jobs", "job", "stragglers", "nodes", "cost", "compare", "alerts", "sql", "sources")
_QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-quic")
# With no GPU, Chromium would otherwise emulate one.
_NO_GPU = "--disable-gpu"
_SHOWS = "text => document.body?.textContent.includes(text)"
_SETTLED = """() => document.querySelector('[data-test-script-state="notRunning"] .fl-page h1, '
    + '[data-test-script-state="notRunning"] .fl-card, [data-testid="stException"]')
  && !document.querySelector('[data-testid="stSkeleton"], [data-stale="true"]')
  && [...document.querySelectorAll('[data-testid="stVegaLiteChart"]')]
    .every(chart => chart.querySelector('svg.marks, canvas'))"""


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "chromium is not on the PATH; .ci/run installs it"
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=[*_QUIET, _NO_GPU])
        try:
            yield browser
        finally:
            browser.close()


class Tab:
    """One page, with everything that went wrong in it and every address that it asked for."""

    def __init__(self, browser, base_url, width=1280, **context):
        viewport = {"width": width, "height": width * 10 // 16}
        self.page = browser.new_context(viewport=viewport, **context).new_page()
        self.page.set_default_timeout(120_000)
        self.base_url, self.errors, self.requests = base_url, [], []
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("dialog", lambda dialog: (self.errors.append("dialog"), dialog.dismiss()))
        self.page.on("request", lambda request: self.requests.append(request.url))

    def open(self, path):
        self.page.goto(f"{self.base_url}/{path}")
        return self.settle()

    def wait_until_drawn(self, text=None):
        """Checked at each frame: a locator's own wait looks only every half second."""
        self.page.wait_for_function(_SHOWS, arg=text or "")
        self.page.wait_for_function(_SETTLED)

    def settle(self, text=None):
        """The text of the page, once it shows `text` and has drawn its charts."""
        self.wait_until_drawn(text)
        return self.page.get_by_test_id("stMain").inner_text()

    def faults(self):
        shown = self.page.locator('[data-testid="stException"], [data-testid="stAlert"]')
        away = self.page.get_by_text("The store gave no answer")
        return [*self.errors, *shown.all_inner_texts(), *away.all_inner_texts()]

    def photograph(self, path, height=None):
        """Streamlit scrolls inside the window, so the window is made as tall as the page."""
        size = self.page.viewport_size
        main = self.page.get_by_test_id("stMainBlockContainer")
        self.page.set_viewport_size(
            size | {"height": height or round(main.bounding_box()["height"])}
        )
        self.page.wait_for_timeout(700)
        self.page.screenshot(path=path)
        self.page.set_viewport_size(size)
