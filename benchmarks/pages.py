"""How soon the Job and Stragglers pages of a large job show their content, in Chromium.

The baseline, in the same run, is a page with nothing to read: Job with no job chosen.
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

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


def show(tab: Tab, path: str, last_text: str, *, is_clicked: bool) -> Cost:
    """Until the last section and every chart are there."""
    if is_clicked:
        tab.open("job?job=1000" if path.startswith("stragglers") else "jobs")
    began_s = time.perf_counter()
    if is_clicked:
        tab.page.locator(f'a[href="./{path}"]').first.click()
    else:
        tab.page.goto(f"{tab.base_url}/{path}")
    tab.wait_until_drawn(last_text)
    wall_s = time.perf_counter() - began_s
    check(not tab.faults(), f"{path} shows {tab.faults()}")
    return Cost(wall_s, 0, 0)


def measure(tab: Tab, gpus: int, repeats: int) -> None:
    cases = {
        f"{name} page of {gpus:,} GPUs, {how}": partial(show, tab, *page, is_clicked=is_clicked)
        for name, page in PAGES.items()
        for how, is_clicked in (("by a click", True), ("loaded from its URL", False))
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
