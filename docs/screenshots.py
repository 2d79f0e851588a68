"""Take the README's screenshots from the demo: python docs/screenshots.py"""

import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests" / "helpers"))

from browser import Tab, chromium  # noqa: E402
from live import Demo  # noqa: E402

HEIGHT_PX = 1000


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Demo(Path(folder) / "store") as demo,
        chromium() as browser,
    ):
        demo.wait_for_findings()
        tab = Tab(browser, demo.dashboard_url)
        tab.open("")
        tab.photograph(ROOT / "docs" / "fleet.png", HEIGHT_PX)
        tab.page.get_by_role("link", name="slow rank").first.click()
        tab.settle("Culprit beside victims")
        tab.photograph(ROOT / "docs" / "stragglers.png", HEIGHT_PX)


if __name__ == "__main__":
    main()
