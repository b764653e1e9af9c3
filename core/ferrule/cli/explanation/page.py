"""The report as one page, with no script and nothing to fetch."""

from __future__ import annotations

from collections import Counter
from importlib import resources

import jinja2

from ferrule.cli.explanation.diagram import figures
from ferrule.cli.explanation.report import Report
from ferrule.cli.explanation.timeline import timelines
from ferrule.cli.terminal import size

_COLOURS = 7
"""How many the page has for ops. Those that fill fewer bytes share a grey."""


def render(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["size"] = size
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    plans = [(plan, figures(plan.outline), timelines(plan.outline)) for plan in report.plans]
    filled: Counter[str] = Counter()
    for timeline in (timeline for _, _, found in plans for timeline in found):
        for maker, _, life in timeline.blocks:
            filled[maker] += life.nbytes * (life.last + 1 - life.first)
    colours = {maker: at for at, (maker, _) in enumerate(filled.most_common(_COLOURS))}
    return (
        environment.from_string(source).render(report=report, plans=plans, colours=colours).lstrip()
    )
