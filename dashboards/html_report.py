"""The dashboards' sections as one HTML file, with no script and nothing to fetch."""

import re
from collections.abc import Iterable, Iterator
from itertools import count

import vl_convert
from markupsafe import Markup

from flopledger.dashboards.blocks import Block, Chart, Columns, Command, Spec
from flopledger.dashboards.markup import heading, joined, note, stylesheet, tag, title
from flopledger.dashboards.sections import fleet, job, job_list, nodes, stragglers
from flopledger.dashboards.views import Views
from flopledger.dashboards.window import Window

_WIDTH_PX = 1120
_GAP_PX = 28
_MAX_JOBS = 10
_HEAD = Markup(f"""<!doctype html><html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="color-scheme" content="light dark"><meta name="viewport" content="width=device-width">
<style>
html {{ font: 15px/1.5 system-ui, sans-serif; }}
body {{ max-width: {_WIDTH_PX}px; margin: 2rem auto; padding: 0 1rem; }}
article + article {{ margin-top: 3rem; padding-top: 2rem; border-top: 2px solid #8886; }}
svg {{ display: block; max-width: 100%; height: auto; margin: .4rem 0; }}
.fl-columns {{ display: grid; gap: {_GAP_PX}px; }}
.fl-page a:not([href]) {{ color: inherit; text-decoration: none; }}
</style>""")
# Streamlit's theme does this for the pages.
_INK = {"labelColor": "currentColor", "titleColor": "currentColor"}
_LINES = dict.fromkeys(("gridColor", "domainColor", "tickColor"), "#8884")


def html_report(views: Views, job_id: str | None, window: Window, *, every_job: bool) -> str:
    ids = [job_id] if job_id else _jobs_by_interest(views, window)
    shown = ids if every_job else ids[:_MAX_JOBS]
    articles = [_job(views, one, window) for one in shown]
    if len(ids) != 1:
        articles.insert(0, _overview(views, window, len(ids) - len(shown)))
    charts = count()
    body = joined(tag("article", _drawn(one, _WIDTH_PX, charts)) for one in articles)
    # Links lead to the dashboards, which are not there.
    body = Markup(re.sub(r' href="[^"]*"', "", body))
    name = tag("title", f"flopledger: {ids[0]}" if len(ids) == 1 else "flopledger")
    return f"{_HEAD}{name}{stylesheet()}{tag('body', body, css='fl-page')}</html>\n"


def _jobs_by_interest(views: Views, window: Window) -> list[str]:
    rows = views.rows(
        f"SELECT job_id FROM jobs WHERE {window.touches('start', 'end')} ORDER BY "
        "job_id IN (SELECT assumeNotNull(job_id) FROM findings) DESC, "
        "gpu_hours * coverage * (1 - goodput) DESC, gpu_hours DESC, job_id"
    )
    return [row["job_id"] for row in rows]


def _overview(views: Views, window: Window, left_out: int) -> Iterator[Block]:
    yield title("Fleet")
    yield from fleet.fleet(views, window)
    yield heading("Jobs")
    yield from job_list.job_list(views, job_list.Selection(), window, has_pages=False)
    if left_out:
        yield note(f"{left_out:,} jobs have no part of their own below; --all adds them.")
    yield heading("Nodes")
    yield from nodes.all_nodes(views)


def _job(views: Views, job_id: str, window: Window) -> Iterator[Block]:
    found = job.read_job(views, job_id)
    yield from job.verdict(views, found, links_to_ranks=False)
    yield from job.details(views, found, window)
    for launch in stragglers.launches_of(views, job_id)[:1]:
        yield heading("Who is slow, and when", "The worst first.")
        yield from stragglers.rank_map(views, job_id, launch, "rank", "work", window)


def _drawn(blocks: Iterable[Block], width_px: int, charts: Iterator[int]) -> Markup:
    parts = []
    for block in blocks:
        match block:
            case Markup():
                parts.append(block)
            case Command(text):
                parts.append(tag("pre", text, css="fl-command"))
            case Chart(spec):
                parts.append(_svg(spec, width_px, next(charts)))
            case Columns(columns, weights):
                shares = weights or [1] * len(columns)
                unit_px = (width_px - _GAP_PX * (len(columns) - 1)) // sum(shares)
                cells = (
                    tag("div", _drawn(own, unit_px * share, charts))
                    for own, share in zip(columns, shares, strict=True)
                )
                tracks = " ".join(f"minmax(0,{share}fr)" for share in shares)
                parts.append(
                    tag("div", *cells, css="fl-columns", style=f"grid-template-columns:{tracks}")
                )
    return joined(parts)


def _svg(spec: Spec, width_px: int, number: int) -> Markup:
    config = spec["config"]
    config = config | {"axis": config["axis"] | _INK | _LINES, "legend": config["legend"] | _INK}
    sized = {"width": width_px, "autosize": {"type": "fit", "contains": "padding"}}
    svg = vl_convert.vegalite_to_svg(spec | sized | {"config": config}, allowed_base_urls=[])
    # Each drawing numbers its clips and gradients from one.
    return Markup(re.sub(r'( id="|="url\(#)', rf"\g<1>c{number}", svg))
