"""The loss curve, as an SVG picture that needs no other file."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence
from statistics import fmean

from ferrule.train.results import Step

_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 770, 56, 390
_MOST_POINTS = 700
_TRAINING, _VALIDATION = "#1f6feb", "#c2570c"


def draw_curve(history: Sequence[Step], title: str) -> str:
    """A long run's points are means of neighbouring steps."""
    size = -(-len(history) // _MOST_POINTS)
    spans = (history[at : at + size] for at in range(0, len(history), size))
    training = [(fmean(s.step for s in span), fmean(s.loss for s in span)) for span in spans]
    validation = [(float(s.step), s.val_loss) for s in history if s.val_loss is not None]
    losses = _ticks(max(loss for _, loss in training + validation), 1e-6)
    steps = _ticks(len(history), 1)

    def x(step: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * step / steps[-1]:.1f}"

    def y(loss: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * loss / losses[-1]:.1f}"

    name = html.escape("".join(c if c.isprintable() else "\ufffd" for c in title))
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 440" role="img" '
        'font-family="sans-serif" font-size="13" fill="#24292f">',
        f"<title>Loss of {name}</title>",
        '<rect width="800" height="440" fill="#fff"/>',
        f'<text x="{_LEFT}" y="22" font-size="16">Loss of {name}</text>',
        f'<text x="{(_LEFT + _RIGHT) // 2}" y="430" text-anchor="middle">step</text>',
    ]
    for loss in losses:
        parts.append(f'<path d="M{_LEFT} {y(loss)}H{_RIGHT}" stroke="#d8dee4"/>')
        parts.append(
            f'<text x="{_LEFT - 8}" y="{y(loss)}" dy="4" text-anchor="end">{loss:g}</text>'
        )
    parts += (f'<text x="{x(s)}" y="410" text-anchor="middle">{s:,.0f}</text>' for s in steps)
    series = [("training", _TRAINING, training), ("validation", _VALIDATION, validation)]
    for index, (label, colour, points) in enumerate(row for row in series if row[2]):
        line = " ".join(f"{x(step)},{y(loss)}" for step, loss in points)
        last_step, last = points[-1]
        parts += [
            f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>',
            f'<circle cx="{x(last_step)}" cy="{y(last)}" r="3" fill="{colour}"/>',
            f'<text x="{_LEFT + 150 * index}" y="42" fill="{colour}">{label} {last:.4g}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def _ticks(most: float, finest: float) -> list[float]:
    """Round numbers from 0 to `most` or just beyond."""
    rough = max(most / 6, finest)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [index * gap for index in range(max(1, math.ceil(most / gap)) + 1)]
