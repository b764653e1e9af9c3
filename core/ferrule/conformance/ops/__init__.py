"""The second level: each op by itself, over types, awkward shapes and extreme values."""

from ferrule.conformance.ops import (
    attention,
    elementwise,
    experts,
    layers,
    loops,
    movement,
    products,
    recurrent,
    rows,
)

_MODULES = elementwise, rows, movement, loops, products, layers, attention, experts, recurrent

FAMILIES = tuple(family for module in _MODULES for family in module.FAMILIES)
