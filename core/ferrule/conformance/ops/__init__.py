"""The second level: each op by itself, over types, awkward shapes and extreme values."""

from ferrule.conformance.ops import attention, elementwise, layers, loops, movement, products, rows

FAMILIES = tuple(
    family
    for module in (elementwise, rows, movement, loops, products, layers, attention)
    for family in module.FAMILIES
)
