"""What a page's blocks say, with no browser."""

import re

from markupsafe import Markup

from flopledger.dashboards.blocks import Columns


def flat(blocks):
    for block in blocks:
        if isinstance(block, Columns):
            yield from flat(one for column in block.columns for one in column)
        else:
            yield block


def text_of(blocks):
    markup = " ".join(block for block in flat(blocks) if isinstance(block, Markup))
    return " ".join(re.sub("<[^>]+>", " ", markup).split())
