"""The rows of a layout's table. Each takes tensors of the folder, and gives GGUF's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ferrule.ir.dtypes import F32, Array
from ferrule.ir.weight import Weight
from ferrule.weights.pieces import Piece, SourceTensor, blocks_of, flat_bytes
from ferrule.weights.shelf import Shelf

Shape = tuple[int, ...]

Arrange = Callable[[Array], Sequence[Array]]
"""From a stored tensor to views of it whose items, read in turn, are those of GGUF's."""


class Rule(Protocol):
    def found(self, shelf: Shelf) -> bool:
        """Whether the folder has any of the tensors that it takes."""

    def apply(self, shelf: Shelf) -> Iterable[SourceTensor]: ...


@dataclass(frozen=True)
class Parameter:
    """One tensor, under its whole name."""

    source: str
    target: str
    shape: Shape
    arrange: Arrange | None = None
    compute: Callable[[Array], Array] | None = None
    """What is done to each value, in float32."""
    becomes: Shape | None = None
    """Its shape in GGUF, if that is another."""

    def found(self, shelf: Shelf) -> bool:
        return shelf.has(self.source)

    def apply(self, shelf: Shelf) -> Iterator[SourceTensor]:
        weight = shelf.take(self.source, self.shape)
        views = self.arrange(blocks_of(weight)) if self.arrange else [blocks_of(weight)]
        pieces = [self._piece(weight, view) for view in views]
        yield shelf.give(self.target, self.becomes or self.shape, pieces)

    def _piece(self, weight: Weight, view: Array) -> Piece:
        if (compute := self.compute) is None:
            return Piece(weight.dtype, (weight,), (view,))

        def convert(part: Array) -> Array:
            return F32.encode(compute(weight.dtype.decode(flat_bytes(part), [part.size])))

        return Piece(F32, (weight,), (view,), convert)


@dataclass(frozen=True)
class Linear:
    """A `.weight` and a `.bias`, which may be absent unless it is `biased`."""

    source: str
    target: str
    rows: int
    columns: int
    arrange: Arrange | None = None
    """It moves whole rows, and so suits the bias too."""
    biased: bool = False

    def found(self, shelf: Shelf) -> bool:
        return shelf.has(f"{self.source}.weight")

    def apply(self, shelf: Shelf) -> Iterator[SourceTensor]:
        parts: dict[str, Shape] = {"weight": (self.rows, self.columns)}
        if self.biased or shelf.has(f"{self.source}.bias"):
            parts["bias"] = (self.rows,)
        for part, shape in parts.items():
            names = f"{self.source}.{part}", f"{self.target}.{part}"
            yield from Parameter(*names, shape, self.arrange).apply(shelf)


def norm(source: str, target: str, width: int, shift: float = 0) -> Rule:
    """`shift` is what the model adds to the weight. A GGUF holds the sum."""
    add = (lambda values: values + np.float32(shift)) if shift else None
    return Parameter(f"{source}.weight", f"{target}.weight", (width,), compute=add)


@dataclass(frozen=True)
class Under:
    """Rules for names that start with `source` in the folder, and with `target` in GGUF."""

    source: str
    target: str
    rules: Sequence[Rule]

    def found(self, shelf: Shelf) -> bool:
        return any(rule.found(shelf.under(self.source, self.target)) for rule in self.rules)

    def apply(self, shelf: Shelf) -> Iterator[SourceTensor]:
        for rule in self.rules:
            yield from rule.apply(shelf.under(self.source, self.target))


class Either:
    """The first list of rules that finds a tensor, or else the last."""

    def __init__(self, *choices: Sequence[Rule]) -> None:
        self.choices = [Under("", "", rules) for rules in choices]

    def found(self, shelf: Shelf) -> bool:
        return any(choice.found(shelf) for choice in self.choices)

    def apply(self, shelf: Shelf) -> Iterator[SourceTensor]:
        found = (choice for choice in self.choices if choice.found(shelf))
        return next(found, self.choices[-1]).apply(shelf)


class Ignored:
    """Tensors that play no part in the answer, by how their names start."""

    def __init__(self, *prefixes: str) -> None:
        self._prefixes = prefixes

    def found(self, shelf: Shelf) -> bool:
        return False

    def apply(self, shelf: Shelf) -> Iterable[SourceTensor]:
        shelf.discard(self._prefixes)
        return ()


@dataclass(frozen=True)
class Constant:
    """A vector that the config implies."""

    target: str
    values: Array

    def found(self, shelf: Shelf) -> bool:
        return False

    def apply(self, shelf: Shelf) -> Iterator[SourceTensor]:
        weight = Weight(self.target, F32, self.values.shape, F32.encode(self.values))
        yield shelf.give(self.target, weight.shape, [Piece.of(weight)])


@dataclass(frozen=True)
class Embeddings:
    """The input's table and the output's. If `tied`, they may be saved under either name or both,
    and two that differ are not tied after all."""

    source: str
    output: str
    shape: Shape
    tied: bool

    def found(self, shelf: Shelf) -> bool:
        return shelf.has(self.source)

    def apply(self, shelf: Shelf) -> Iterator[SourceTensor]:
        names = [self.source, self.output]
        if self.tied:
            names = [name for name in names if shelf.has(name)] or names
        pieces = [Piece.of(shelf.take(name, self.shape)) for name in names]
        yield shelf.give("token_embd.weight", self.shape, pieces[:1])
        if pieces[1:] and not (self.tied and self._same(*pieces)):
            yield shelf.give("output.weight", self.shape, pieces[1:])

    def _same(self, a: Piece, b: Piece) -> bool:
        width = self.shape[-1]
        same = a.dtype is b.dtype and all(
            np.array_equal(x.data(x.dtype), y.data(y.dtype))
            for x, y in zip(a.split(width), b.split(width), strict=True)
        )
        a.evict()
        b.evict()
        return same
