"""Turns graphs into plans on one device, with the host as its fallback, and keeps them."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping

from ferrule.compiler.decompose import decode_weight, decompose
from ferrule.compiler.fuse import fuse
from ferrule.compiler.partition import partition
from ferrule.compiler.prune import prune_rows
from ferrule.errors import BackendError
from ferrule.ir import Array, Graph, Node
from ferrule.plugin import DeviceInfo, DeviceOptions
from ferrule.plugin.registry import Registry
from ferrule.scheduler.placement import Placement, Remark
from ferrule.scheduler.plan import Plan, Stage
from ferrule.scheduler.residence import Residence


class Scheduler:
    """Not thread-safe: its owner holds a `Guard`."""

    def __init__(
        self, registry: Registry, info: DeviceInfo, options: DeviceOptions, strict: bool = False
    ) -> None:
        self._registry = registry
        self._options = options
        self._strict = strict
        self._residences: dict[DeviceInfo, Residence] = {}
        self._main = self._residence(info)
        self._plans: dict[Hashable, Plan] = {}
        self._pool_extents: dict[str, int] = {}
        self._decoded = functools.cache(decode_weight)

    def plan(self, key: Hashable, build: Callable[[], Graph]) -> Plan:
        """The plan for `key`. `build` is called only the first time."""
        if key not in self._plans:
            self._plans[key] = self._compile(build())
        return self._plans[key]

    def run(self, plan: Plan, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return plan.run(inputs, self._pool_extents)

    def grow(self, dim: str, extent: int) -> None:
        """Lengthens the states whose first axis is `dim`, keeping their values and all plans.

        A state that is never grown has the length of its limit.
        """
        extents = {**self._pool_extents, dim: extent}
        for residence in self._residences.values():
            residence.grow_pools(extents)
        self._pool_extents = extents

    def close(self) -> None:
        while self._plans:
            self._plans.popitem()[1].close()
        self._decoded.cache_clear()
        for residence in self._residences.values():
            residence.close()

    def _residence(self, info: DeviceInfo) -> Residence:
        if info not in self._residences:
            self._residences[info] = Residence(info, self._registry.open(info, self._options))
        return self._residences[info]

    def _compile(self, graph: Graph) -> Plan:
        decomposed: Counter[tuple[str, str]] = Counter()
        fallbacks: Counter[tuple[str, str]] = Counter()
        graph = fuse(prune_rows(graph), lambda node: not self._main.declines(node))
        graph = decompose(
            graph,
            self._main.declines,
            self._decoded,
            lambda node, reason: decomposed.update([(node.op.name, reason)]),
        )
        for tensor in graph.states.values():
            if dim := tensor.type.dim:
                self._pool_extents.setdefault(dim.name, dim.limit)
        parts = partition(graph, lambda node: self._place(node, fallbacks))
        ops: Counter[str] = Counter()
        for residence, part in parts:
            ops[residence.info.id] += len(part.nodes)
        stages = [Stage(residence, part, self._pool_extents) for residence, part in parts]
        return Plan(graph, stages, Placement(dict(ops), _remarks(fallbacks), _remarks(decomposed)))

    def _place(self, node: Node, fallbacks: Counter[tuple[str, str]]) -> Residence:
        reason = self._main.declines(node)
        if reason is None:
            return self._main
        problem = f"{self._main.info.id} cannot run {node}: {reason}."
        if self._strict:
            raise BackendError(f"{problem} strict=True forbids falling back to the host.")
        if any(tensor.pool for tensor in node.inputs):
            raise BackendError(f"{problem} It works on state, so it cannot run elsewhere.")
        host = self._residence(self._registry.host())
        if refusal := host.declines(node):
            raise BackendError(f"{problem} Nor can the host: {refusal}.")
        fallbacks[node.op.name, reason] += 1
        return host


def _remarks(counts: Counter[tuple[str, str]]) -> tuple[Remark, ...]:
    return tuple(Remark(op, reason, count) for (op, reason), count in counts.items())
