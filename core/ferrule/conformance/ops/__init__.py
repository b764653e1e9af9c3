"""The second level: each op by itself, over types, awkward shapes and extreme values."""

from ferrule.conformance.ops import (
    attention,
    delta_gradient,
    elementwise,
    experts,
    layers,
    loops,
    losses,
    movement,
    products,
    recurrent,
    rows,
    spans,
    transposed,
    windows,
)

_MODULES = (
    *(elementwise, rows, movement, loops, products, layers, attention, experts, recurrent),
    *(transposed, spans, delta_gradient, losses, windows),
)

FAMILIES = tuple(family for module in _MODULES for family in module.FAMILIES)
