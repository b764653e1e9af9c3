"""Checks for the fields of a frozen dataclass of options. Each leaves a plain Python value."""

from __future__ import annotations

from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from ferrule.errors import InputError


def require(condition: bool, name: str, value: object, wanted: str) -> None:
    if not condition:
        raise InputError(f"{name} must be {wanted}, not {value!r:.80}.")


def within(value: Any, low: float, high: float) -> bool:
    """Compares as Python numbers: an int may not fit a float, nor a bound a NumPy type."""
    plain: Any = value.item() if isinstance(value, np.generic) else value
    return isinstance(value, Real) and not isinstance(value, bool) and bool(low <= plain <= high)


def integer(
    options: object, name: str, low: int, high: int = 2**64 - 1, optional: bool = False
) -> None:
    value = getattr(options, name)
    if value is not None or not optional:
        valid = isinstance(value, Integral) and within(value, low, high)
        require(valid, name, value, f"an integer from {low} to {high}")
        object.__setattr__(options, name, int(value))


def number(options: object, name: str, low: float, high: float) -> None:
    value = getattr(options, name)
    require(within(value, low, high), name, value, f"a number from {low} to {high}")
    object.__setattr__(options, name, float(value))


def flags(options: object, *names: str) -> None:
    for name in names:
        value = getattr(options, name)
        valid = isinstance(value, Integral | np.bool_) and value in (0, 1)
        require(valid, name, value, "True or False")
        object.__setattr__(options, name, bool(value))


def choice(options: object, name: str, choices: Collection[str]) -> None:
    value = getattr(options, name)
    require(str(value).lower() in choices, name, value, f"one of {', '.join(choices)}")
    object.__setattr__(options, name, str(value).lower())


def listed(
    options: object, name: str, valid: Callable[[object], bool], kind: type, wanted: str
) -> None:
    if (value := getattr(options, name)) is not None:
        items = value.tolist() if isinstance(value, np.ndarray) else value
        some = isinstance(items, list | tuple) and bool(items)
        require(some and all(map(valid, items)), name, value, wanted)
        object.__setattr__(options, name, tuple(map(kind, items)))
