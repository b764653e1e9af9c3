"""Where a layout's rules send each matrix of a folder, and so its low-rank factors too."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ferrule.ir.dtypes import Array
from ferrule.weights.adapter import HEAD, TABLE
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.expert_rules import PerExpert
from ferrule.weights.implied_config import implied_config
from ferrule.weights.rules import Arrange, Either, Embeddings, Linear, Parameter, Rule, Shape, Under


class Factors(NamedTuple):
    """Of the matrix b a, or of a stack of them."""

    a: Array
    b: Array

    def transposed(self) -> Factors:
        return Factors(self.b.swapaxes(-1, -2), self.a.swapaxes(-1, -2))


@dataclass(frozen=True)
class Route:
    target: str
    shape: Shape
    """In the folder."""
    becomes: Shape
    arrange: Arrange | None = None
    expert: int | None = None
    """Its place in the target, if that is a stack of several of the folder's tensors."""

    def carry(self, factors: Factors) -> Factors:
        """Rearranges the factors of the folder's matrix, as the rule would their product."""
        if not self.arrange:
            return factors
        if self.transposes():
            rows, columns, factors = self._order(-1)[0], self._order(-2)[1], factors.transposed()
        else:
            rows, columns = self._order(-2)[0], self._order(-1)[1]
        return Factors(factors.a[..., columns], factors.b[..., rows, :])

    def transposes(self) -> bool:
        return bool(self.arrange and np.ptp(self._order(-2)[1]))

    def _order(self, axis: int) -> tuple[Array, Array]:
        """The index along the folder's `axis` of the target's first column, and its first row."""
        assert self.arrange
        index = np.arange(self.shape[axis], dtype=np.int32)
        grid = np.broadcast_to(index[:, None] if axis == -2 else index, self.shape)
        views, (rows, columns) = self.arrange(grid), self.becomes[-2:]
        firsts = np.concatenate([view.flat[: rows * columns : columns] for view in views])
        return firsts[:rows], views[0].flat[:columns]


class Routes:
    def __init__(self, base: Checkpoint, names: Collection[str]) -> None:
        """`names` are some of the folder's, which show what wraps the model there."""
        config, layout = implied_config(base)
        self._routes: dict[str, list[Route]] = defaultdict(list)
        self.shapes: dict[str, Shape] = {}
        """Of all that the rules give, by GGUF's names."""
        for source, route in _walk(layout.table(config, names).rules, "", ""):
            if all(route.target != known.target for known in self._routes[source]):
                self._routes[source].append(route)
            self.shapes[route.target] = route.becomes
        self._parameters: dict[str, list[str]] = defaultdict(list)
        """The sources in each module."""
        for source in self._routes:
            self._parameters[source.rpartition(".")[0]].append(source)

    def of(self, module: str, a: Array, b: Array) -> list[tuple[str, Route, Factors]]:
        """For a module that PEFT adapts: each target's factors, with the name that PEFT's patterns
        are matched against. Empty if the model has no such module, or none of these shapes."""
        if routes := self._routes.get(f"{module}.weight"):
            shape = len(b), a.shape[1]
            fitting = (x for x in routes if not x.arrange or x.shape == shape)
            fitting = (x for x in fitting if x.expert is None or x.shape == shape)
            return [(module, route, route.carry(Factors(a, b))) for route in fitting]
        # Stacks are parameters of one module, and PEFT wraps it once more for each.
        home = re.sub(r"(\.base_layer)+$", "", module)
        return [
            (source, route, route.carry(factors))
            for source in self._parameters.get(home, ())
            for route in self._routes[source]
            if (factors := _unstacked(route, a, b))
        ]


def _unstacked(route: Route, a: Array, b: Array) -> Factors | None:
    """PEFT lays the experts' a one under another, and interleaves the columns of their b."""
    if len(route.shape) != 3 or len(a) % (count := route.shape[0]):
        return None
    given = Factors(
        a.reshape(count, -1, a.shape[1]), b.reshape(len(b), -1, count).transpose(2, 0, 1)
    )
    # Its versions differ in which axis they take for the input's. Only a square leaves any doubt.
    for factors in (given, given.transposed())[:: -1 if route.transposes() else 1]:
        if (factors.b.shape[1], factors.a.shape[2]) == route.shape[1:]:
            return factors
    return None


def _walk(rules: Iterable[Rule], source: str, target: str) -> Iterator[tuple[str, Route]]:
    for rule in rules:
        match rule:
            case Under():
                yield from _walk(rule.rules, source + rule.source, target + rule.target)
            case Either():
                yield from _walk(rule.choices, source, target)
            case Linear():
                name, shape = f"{target}{rule.target}.weight", (rule.rows, rule.columns)
                yield f"{source}{rule.source}.weight", Route(name, shape, shape, rule.arrange)
            case Parameter():
                shapes = rule.shape, rule.becomes or rule.shape
                yield source + rule.source, Route(target + rule.target, *shapes, rule.arrange)
            case Embeddings():
                yield source + rule.source, Route(TABLE, rule.shape, rule.shape)
                yield source + rule.output, Route(HEAD, rule.shape, rule.shape)
            case PerExpert():
                for at in range(rule.shape[0]):
                    route = Route(target + rule.target, rule.shape[1:], rule.shape, expert=at)
                    yield source + rule.source.format(at), route
