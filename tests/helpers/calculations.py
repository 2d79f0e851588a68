"""The calculator, and the comparison with published figures that `docs/mfu.md` holds."""

import json
import re

from support import ROOT, run, write

MFU_PAGE = (ROOT / "docs" / "mfu.md").read_text()


def calculate(*arguments):
    result = run("mfu", "--json", *arguments)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def config_file(folder, **config):
    return write(folder / "config.json", json.dumps(config))


def published_rows():
    """Each row of the page's table, by column."""
    table = re.search(r"^\| Source \| Model .*?\n\n", MFU_PAGE, re.DOTALL | re.MULTILINE)[0]
    header, _, *rows = (
        [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.strip().split("\n")
    )
    return [dict(zip(header, row, strict=True)) for row in rows]
