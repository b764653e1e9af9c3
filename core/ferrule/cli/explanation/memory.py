"""A fit and its estimate, as `explain` and `inspect` both show them."""

from __future__ import annotations

from ferrule.cli import flags
from ferrule.cli.terminal import size
from ferrule.engine.adapted import roster_of
from ferrule.engine.fit import Fit
from ferrule.engine.projectors import projector_type
from ferrule.engine.room import headroom, margin, spare
from ferrule.plugin import Need

HEADER = "device", "weights", "cache", "working", "total", "headroom", "free", "outcome"


def facts(fitted: Fit) -> list[tuple[str, str]]:
    options = fitted.options
    each = f" for each of {options.sequences} sequences" * (options.sequences > 1)
    chosen = flags.spelled(fitted.chosen)
    outcome = f"chose {chosen}" if chosen else "changed nothing"
    if fitted.problem:
        outcome = f"{fitted.problem} The nearest is {chosen}" if chosen else fitted.problem
    return [
        ("context", f"{fitted.choice.context:,} tokens{each}, cached in {options.kv_type}"),
        *(
            (f"adapter {id}", f"{adapter.path}, {size(adapter.nbytes)}, at scale {adapter.scale:g}")
            for id, adapter in enumerate(roster_of(fitted.network).adapters)
        ),
        *_projector(fitted),
        ("fit", outcome if options.fit else "off"),
    ]


def _projector(fitted: Fit) -> list[tuple[str, str]]:
    if not (seeing := fitted.seeing):
        return []
    found, device = seeing[0].checkpoint, seeing[1].id
    nbytes = size(sum(weight.nbytes for weight in found.tensors.values()))
    kind = projector_type(found.metadata)
    return [("projector", f"{found.path}, {kind}, {nbytes}, on {device}")]


def rows(fitted: Fit) -> list[tuple[str, ...]]:
    return [(need.device, *map(size, _sizes(need)), _outcome(need)) for need in fitted.needs()]


def _sizes(need: Need) -> tuple[int, ...]:
    return need.weights, need.states, need.working, need.total, headroom(need), need.free


def _outcome(need: Need) -> str:
    if margin(need) < 0:
        return f"lacks {size(-margin(need))}"
    return f"{size(spare(need))} to spare" if spare(need) >= 0 else f"pages {size(-spare(need))}"
