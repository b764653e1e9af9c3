"""Ops that work on each value by itself, and broadcasting."""

from __future__ import annotations

from functools import partial

import numpy as np
from numpy.random import Generator

from ferrule import ir
from ferrule.conformance.case import Family
from ferrule.conformance.sketch import LIMITS, Sketch
from ferrule.conformance.trial import Trial
from ferrule.ir import F32, I32, DType, Tensor
from ferrule.ir.tensor import OPS, Shape

_SPECIAL = (0, -0.0, 1, -2.5, np.inf, -np.inf, np.nan)
_INTEGERS = (0, 1, -1, 7, -7, 2**24 + 1, 2**31 - 1, -(2**31))
_FAR = np.geomspace(1e-30, 1e30, 257)
_ANGLES = np.concatenate([np.geomspace(1e-6, 131072, 257), np.arange(-8, 9) * np.pi / 2])
_RANGES = {
    "exp": np.linspace(-110, 88, 397),
    "log": np.concatenate([_FAR, np.linspace(0.9, 1.1, 41)]),
    "sqrt": _FAR,
    "sin": _ANGLES,  # Rotary angles grow with the position.
    "cos": _ANGLES,
}


def unary(name: str, rng: Generator, limit: int) -> Trial:
    s = Sketch(rng, limit)

    def operand(*shape: int | ir.Dim) -> Tensor:
        low = 0.01 if name in ("log", "sqrt") else -9
        return s.drawn(lambda shape: rng.uniform(low, 9, shape), *shape)

    shapes = (s.tokens, 67), (s.tokens,), (), (3, 1031)
    return s.trial(*(OPS[name](operand(*shape)) for shape in shapes))


def unary_extremes(name: str, rng: Generator, values: str) -> Trial:
    s = Sketch(rng)
    return s.trial(OPS[name](s.given(_RANGES[name] if values == "far" else _SPECIAL)))


def _apply(name: str, s: Sketch, a: Tensor, b: Tensor) -> Tensor:
    if name == "where":
        return ir.where(s.ints(*b.shape, low=-1, high=2), a, b)
    return OPS[name](a, b)


def binary(name: str, rng: Generator, dtype: DType, limit: int) -> Trial:
    s = Sketch(rng, limit)
    t = s.tokens
    pairs: list[tuple[Shape, Shape]] = [
        ((t, 3, 17), (t, 3, 17)),
        ((t, 64), (64,)),
        ((t, 1, 5), (4, 1)),
        ((t, 1), (t, 33)),
        ((), (t,)),
        ((), ()),
        ((2, 1, 3, 1, 2, 1), (3, 1, 2, 1, 4)),
        ((2, 1), (3001,)),
    ]
    operands = [(s.values(dtype, *a), s.values(dtype, *b)) for a, b in pairs]
    x = s.values(dtype, t, 5, 7)
    operands += [
        (x, x),
        (x, s.weight(dtype, 7)),
        (s.weight(dtype), x),
        (ir.transpose(x, axes=(0, 2, 1)), ir.narrow(s.values(dtype, t, 7, 9), start=3, stop=8)),
    ]
    return s.trial(*(_apply(name, s, a, b) for a, b in operands))


def binary_extremes(name: str, rng: Generator, values: str) -> Trial:
    """Every pair of the values. Integers wrap around."""
    s = Sketch(rng)
    far = np.concatenate([_FAR[::16], -_FAR[8::16]])
    column = np.array({"far": far, "special": _SPECIAL, "integers": _INTEGERS}[values])
    dtype = I32 if values == "integers" else F32
    return s.trial(_apply(name, s, s.given(column[:, None], dtype), s.given(column, dtype)))


def cast(rng: Generator, limit: int) -> Trial:
    s = Sketch(rng, limit)
    edges = s.given([0.999, -0.999, 2.5, -2.5, -0.0, 2.0**31 - 128, -(2.0**31)])
    to_floats = s.ints(s.tokens, 3), s.given(_INTEGERS, I32), s.floats(s.tokens, 33)
    return s.trial(
        *(ir.cast(x, dtype=I32) for x in (s.floats(s.tokens, 7, scale=50), edges)),
        *(ir.cast(x, dtype=F32) for x in to_floats),
    )


FAMILIES = [Family("op/cast", cast, {"limit": LIMITS})]
for _name in _RANGES:
    FAMILIES += [
        Family(f"op/{_name}", partial(unary, _name), {"limit": LIMITS}),
        Family(f"op/{_name}", partial(unary_extremes, _name), {"values": ("far", "special")}),
    ]
for _name in ("add", "sub", "mul", "div", "maximum", "less", "where"):
    _kinds = "far", "special", "integers"
    FAMILIES += [
        Family(f"op/{_name}", partial(binary, _name), {"dtype": (F32, I32), "limit": LIMITS}),
        Family(f"op/{_name}", partial(binary_extremes, _name), {"values": _kinds}),
    ]
