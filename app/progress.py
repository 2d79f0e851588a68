"""Progress on standard error, for imports that last long enough to need it."""

import sys

from tqdm import tqdm

from flopledger.dashboards.wording import printable

QUIET_FOR_S = 2.0


class ImportProgress:
    def __init__(self) -> None:
        self._bar = tqdm(
            desc="Reading",
            unit=" files",
            delay=QUIET_FOR_S,
            mininterval=0.2 if sys.stderr.isatty() else QUIET_FOR_S,
            miniters=0,
            leave=False,
        )

    def begin(self, files: int) -> None:
        self._bar.total = files

    def reading(self, name: str, lines: int) -> None:
        self._bar.set_postfix_str(f"{printable(name.rpartition('/')[2])}, line {lines:,}", False)
        self._bar.update(0)

    def file_done(self) -> None:
        self._bar.set_postfix_str("", False)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()
