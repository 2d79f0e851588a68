"""Runs side by side, and scaling curves."""

from collections.abc import Iterator

import orjson

from flopledger.dashboards.blocks import Block, Download, Row
from flopledger.dashboards.charts.comparisons import scaling
from flopledger.dashboards.markup import (
    Column,
    bullets,
    card,
    heading,
    job_link,
    note,
    table,
    tag,
    unknown,
)
from flopledger.dashboards.text.comparison import change_in_words, figure_rows
from flopledger.dashboards.views import Views

_TONES = {"slower": "warn", "faster": "good"}
_MAX_CURVES = 7
_SIZES_OF_EACH_WORK = """
SELECT concat(toString(round(flops_per_token / 1e9, 1)), ' GFLOPs a token, ',
        ifNull(gpu_type, 'unknown GPU'), ifNull(concat(' ', precision), '')) AS work,
    gpus, count() AS runs, medianExact(tflops_per_gpu) AS tflops,
    count() OVER (PARTITION BY work) AS sizes
FROM jobs WHERE tflops_per_gpu > 0 AND gpus > 0 AND flops_per_token > 0
GROUP BY work, gpus QUALIFY sizes > 1 ORDER BY sizes DESC, work, gpus
"""


def side_by_side(comparison: Row) -> Iterator[Block]:
    baseline, *others = sets = comparison["sets"]
    for one in others:
        against = (job_link(one["name"]), " against ", job_link(baseline["name"]))
        lead = tag("p", *against, f": {change_in_words(one['change'])}.", css="fl-lead")
        yield card(lead, tone=_TONES.get((one["change"] or {}).get("verdict", ""), ""))
    yield bullets(comparison["warnings"])

    def column(at: int, name: str) -> Column:
        missing = unknown("Its own page says what is missing.")
        return Column(
            name,
            lambda row: missing if row["cells"][at] == "-" else row["cells"][at],
            "number wrap",
        )

    columns = [Column("", lambda row: row["cells"][0].strip())]
    columns += [column(at, one["name"]) for at, one in enumerate(sets, 1)]
    yield table(columns, [{"cells": cells} for cells in figure_rows(sets)])
    yield Download(
        "Download JSON", "compare.json", orjson.dumps(comparison, option=orjson.OPT_INDENT_2)
    )


def scaling_curves(views: Views) -> Iterator[Block]:
    rows = views.rows(_SIZES_OF_EACH_WORK)
    works = list(dict.fromkeys(row["work"] for row in rows))[:_MAX_CURVES]
    yield heading("Scaling", "The median of all runs of one work at each size. Flat is perfect.")
    if works:
        yield scaling([row for row in rows if row["work"] in works])
    else:
        yield note("No model has run on the same GPU at two sizes.")
