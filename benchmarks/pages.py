"""How soon the Job and Stragglers pages of a large job show their content, in Chromium.

A click is one on the way from the front page. The baseline, in the same run, is a page with
nothing to read: Job with no job chosen.
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))

from browser import Tab, chromium
from harness import FLOPLEDGER, HEADER, Cost, alternate, check, parser, row, run
from live import Service

GPUS = 4096
TARGET_S = 2
JOB = ("--layout", "ddp", "--steps", 300, "--traced", "1:24", "--fault", "slow_rank")
PAGES = {
    "Job": ("job?job=1000", "How MFU was counted"),
    "Stragglers": ("stragglers?job=1000", "Culprit beside victims"),
}


def show(tab: Tab, path: str, last_text: str, *, is_clicked: bool, is_whole: bool = True) -> Cost:
    """Until the last section and every chart are there, or else until the first chart is."""
    if is_clicked:
        tab.open("")
        tab.page.get_by_role("link", name="Jobs", exact=True).click()
        tab.settle("1 to 1 of 1 job")
        if path.startswith("stragglers"):
            tab.page.get_by_role("link", name="1000", exact=True).click()
            tab.settle(PAGES["Job"][1])
    began_s = time.perf_counter()
    if is_clicked:
        tab.page.locator(f'a[href="./{path}"]').first.click()
    else:
        tab.page.goto(f"{tab.base_url}/{path}")
    if is_whole:
        tab.wait_until_drawn(last_text)
    else:
        tab.page.wait_for_function("document.querySelector('svg.marks, canvas')")
    wall_s = time.perf_counter() - began_s
    tab.wait_until_drawn(last_text)
    check(not tab.faults(), f"{path} shows {tab.faults()}")
    return Cost(wall_s, 0, 0)


def measure(tab: Tab, gpus: int, repeats: int) -> None:
    cases = {
        f"{name} page of {gpus:,} GPUs, {how}": partial(show, tab, *PAGES[name], **manner)
        for name, how, manner in (
            ("Job", "clicked", {"is_clicked": True}),
            ("Job", "from its URL, to the first chart", {"is_clicked": False, "is_whole": False}),
            ("Job", "from its URL", {"is_clicked": False}),
            ("Stragglers", "clicked", {"is_clicked": True}),
            ("Stragglers", "from its URL", {"is_clicked": False}),
        )
    }
    empty = partial(show, tab, "job", "Choose one here", is_clicked=False)
    # The first visit starts Streamlit, and fills the browser's cache.
    alternate(1, empty, *cases.values())
    baseline, *each = alternate(repeats, empty, *cases.values())
    print(HEADER)
    for work, runs in zip(cases, each, strict=True):
        row(
            work,
            runs,
            baseline=f"loading an empty page, {baseline}",
            result=f"{runs.wall_s / baseline.wall_s:.1f}× as long",
            target=f"{TARGET_S} s",
            is_met=runs.wall_s <= TARGET_S,
        )


def main() -> None:
    flags = parser(__doc__, repeats=5).parse_args()
    gpus = round(GPUS * flags.scale / 8) * 8
    with tempfile.TemporaryDirectory() as scratch:
        files, store = Path(scratch) / "files", Path(scratch) / "store"
        sampling = ("--scrape-s", 60, "--checkpoint-every", 100)
        run(FLOPLEDGER, "simulate", files, "--gpus", gpus, *JOB, *sampling)
        run(FLOPLEDGER, "import", files, "--store", store)
        with Service(store) as service, chromium() as browser:
            measure(Tab(browser, service.dashboard_url), gpus, flags.repeats)


if __name__ == "__main__":
    main()
