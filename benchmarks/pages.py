"""How soon the Job and Stragglers pages of a large job show their content, in Chromium.

The baseline, in the same run, is a page with nothing to read: Job with no job chosen.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from browser import Tab, chromium
from live import FLOPLEDGER, Service

REPEATS = 5


def seconds_to_show(tab: Tab, path: str, text: str, *, is_clicked: bool) -> float:
    """Until `text` and every chart is there."""
    if is_clicked:
        tab.open("job?job=1000" if path.startswith("stragglers") else "jobs")
    began_s = time.perf_counter()
    if is_clicked:
        tab.page.locator(f'a[href="./{path}"]').first.click()
    else:
        tab.page.goto(f"{tab.base_url}/{path}")
    tab.settle(text)
    return time.perf_counter() - began_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", default="4096")
    gpus = parser.parse_args().gpus
    with tempfile.TemporaryDirectory() as scratch:
        files, store = Path(scratch) / "files", Path(scratch) / "store"
        job = ["--gpus", gpus, "--layout", "ddp", "--steps", "300", "--traced", "1:24"]
        job += ["--fault", "slow_rank", "--scrape-s", "60", "--checkpoint-every", "100"]
        subprocess.run([*FLOPLEDGER, "simulate", files, *job], check=True, stdout=sys.stderr)
        subprocess.run(
            [*FLOPLEDGER, "import", files, "--store", store], check=True, stdout=sys.stderr
        )
        with Service(store) as service, chromium() as browser:
            tab = Tab(browser, service.dashboard_url)
            cases = (
                ("Baseline", "job", "Choose one here", False),
                ("Job, loaded", "job?job=1000", "How MFU was counted", False),
                ("Job, clicked", "job?job=1000", "How MFU was counted", True),
                ("Stragglers, loaded", "stragglers?job=1000", "Culprit beside victims", False),
                ("Stragglers, clicked", "stragglers?job=1000", "Culprit beside victims", True),
            )
            print("| Page | Median s | Range | Over the baseline |\n|---|---|---|---|")
            baseline_s = None
            for name, path, text, is_clicked in cases:
                # The first visit starts Streamlit, and fills the browser's cache.
                _, *times_s = (
                    seconds_to_show(tab, path, text, is_clicked=is_clicked)
                    for _ in range(REPEATS + 1)
                )
                assert not tab.faults(), tab.faults()
                median_s = statistics.median(times_s)
                baseline_s = baseline_s or median_s
                spread = f"{min(times_s):.2f} to {max(times_s):.2f}"
                print(f"| {name} | {median_s:.2f} | {spread} | {median_s / baseline_s:.1f}× |")


if __name__ == "__main__":
    main()
