"""Puts what a schema says of a number as the bounds that llguidance gets right."""

from typing import Any

MAX_NUMBER = 1 << 53
"""llguidance keeps numbers as floats."""

_WIDTHS = {
    **{f"int{bits}": (-(1 << bits - 1), (1 << bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, (1 << bits) - 1) for bits in (8, 16, 32, 64)},
    "int": (-MAX_NUMBER, MAX_NUMBER),
    "uint": (0, MAX_NUMBER),
}
"""The formats that OpenAPI and Rust's schemars give to integers."""
_MARGIN = 1e-12


def width_as_bounds(given: dict[str, Any]) -> dict[str, Any]:
    width = _WIDTHS.get(str(given.get("format")))
    if not width or given.get("type") not in ("integer", ["integer", "null"]):
        return given
    low, high = max(width[0], -MAX_NUMBER), min(width[1], MAX_NUMBER)
    least, most = given.get("minimum", low), given.get("maximum", high)
    if not (isinstance(least, int | float) and isinstance(most, int | float)):
        return given
    rest = {key: value for key, value in given.items() if key != "format"}
    return rest | {"minimum": max(least, low), "maximum": min(most, high)}


def inclusive(node: dict[str, Any]) -> dict[str, float]:
    """Inclusive bounds just inside those exclusive ones of a checked schema that face away from 0.

    llguidance lets some of these through, such as 0 in (0, 0.5]. The others are left alone: up to
    0.999, it would not let a number end at 0.9.
    """
    if node.get("type") == "integer":
        return {}
    bounds: dict[str, float] = {}
    for key, inward, tighter in ("minimum", 1, max), ("maximum", -1, min):
        edge = node.get(f"exclusive{key.title()}", False)
        if isinstance(edge, bool):  # In draft 4 it is a flag on the other keyword.
            edge = node.get(key) if edge else None
        if edge is not None and edge * inward >= 0:
            inside = float(f"{edge + inward * _MARGIN * (abs(edge) or 1):.14g}")
            bounds[key] = tighter(inside, node.get(key, inside))
    return bounds
