"""A whole `Device`, from a stream and the rules that launch a backend's own kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ferrule.errors import BackendError
from ferrule.ir import Graph, Node, Tensor, Weight
from ferrule.ir.tensor import OPS
from ferrule.kernelkit.contract import Stream
from ferrule.kernelkit.heap import Heap, Tally
from ferrule.kernelkit.launch import Size, View
from ferrule.kernelkit.launcher import Launcher, Scratch
from ferrule.kernelkit.layouts import has_layout, placed_bytes
from ferrule.kernelkit.long_tail import LONG_TAIL
from ferrule.kernelkit.lowering import STRUCTURAL, Lowering, Rule
from ferrule.kernelkit.stream import StreamDriver
from ferrule.plugin import Buffer, DeviceInfo, DeviceOptions, Program

_MOST_VALUES = 2**32 - 2**24
"""Kernels count in 32 bits, and a launch is rounded up to whole work groups."""


class KernelDevice:
    def __init__(self, stream: Stream, tuned: Mapping[str, Rule], options: DeviceOptions) -> None:
        _check_names(tuned)
        self._driver = StreamDriver(stream)
        self._rules = dict(tuned), LONG_TAIL, STRUCTURAL
        self._deterministic = options.deterministic
        self._heap = Heap(self._driver.allocate, options.threads)
        self._scratch = Scratch()

    def declines(self, node: Node) -> str | None:
        for tensor in (*node.inputs, *node.outputs):
            if not has_layout(tensor.dtype):
                return f"the type {tensor.dtype} is not implemented"
            if not tensor.type.dim and math.prod(tensor.type.bounds) > _MOST_VALUES:
                return f"{tensor.type} has more than {_MOST_VALUES:,} values"
        rule = self._rule_for(node)
        return rule if isinstance(rule, str) else None

    def allocate(self, nbytes: int) -> Buffer:
        return self._driver.allocate(nbytes)

    def upload(self, weight: Weight, matrix: bool) -> View:
        """One layout serves every op, so `matrix` changes nothing."""
        return self._heap.upload(weight)

    def compile(self, program: Program) -> Launcher:
        graph = program.graph
        lowering = self._lowering(program, self._heap)
        steps = lowering.lower(graph)
        results = [(lowering.view(y), Size.of(*y.shape) * 4) for y in graph.outputs.values()]
        self._scratch.reserve(lowering.scratch_bytes, self._driver.allocate)
        return Launcher(self._driver, steps, graph.dims, results, self._scratch)

    def measure(
        self, weights: Sequence[tuple[Weight, bool]], programs: Sequence[Program]
    ) -> tuple[int, int]:
        """A dry run of `upload` and `compile`. Tables share slabs with weights, and count so."""
        tally, scratch = Tally(), 0
        heap = Heap(tally.allocate, threads=1)
        views = {weight: heap.reserve(placed_bytes(weight)) for weight, _ in weights}
        for program in programs:
            placed = {tensor: views[weight] for tensor, weight in _constants(program.graph)}
            program = replace(program, weights=placed)
            lowering = self._lowering(program, heap)
            lowering.lower(program.graph)
            scratch = max(scratch, lowering.scratch_bytes)
        return tally.nbytes, scratch

    def free_memory(self) -> int | None:
        return self._driver.free_memory()

    def reaches(self, other: DeviceInfo) -> bool:
        return self._driver.reaches(other)

    def lend(self, buffer: Buffer, offset: int, nbytes: int) -> object:
        return self._driver.lend(buffer, offset, nbytes)

    def fetch(self, buffer: Buffer, offset: int, loan: object) -> None:
        self._driver.fetch(buffer, offset, loan)

    def close(self) -> None:
        self._heap.clear()
        self._scratch = Scratch()
        self._driver.close()

    def _rule_for(self, node: Node) -> Rule | str:
        """The tuned rule, or else the portable one, or else why neither takes the node."""
        reason = "there is no kernel for it"
        for rules in self._rules:
            if rule := rules.get(node.op.name):
                unknown = [name for name in node.attrs if name not in rule.attributes]
                if unknown:
                    reason = f"its attribute {unknown[0]} is not implemented"
                elif declined := rule.declines(node):
                    reason = declined
                else:
                    return rule
        return reason

    def _lowering(self, program: Program, heap: Heap) -> Lowering:
        return Lowering(program, self._rule_for, heap, self._driver.threads, self._deterministic)


def _check_names(tuned: Mapping[str, Rule]) -> None:
    for name in tuned:
        if name in STRUCTURAL:
            raise BackendError(f"There is a rule for {name}, which only kernelkit can lower.")
        if name not in OPS:
            import difflib

            hint = "".join(f" Did you mean {x}?" for x in difflib.get_close_matches(name, OPS, 1))
            raise BackendError(f"There is a rule for {name!r}, which is no op.{hint}")


def _constants(graph: Graph) -> Iterator[tuple[Tensor, Weight]]:
    """Those of loop bodies too."""
    for node in graph.nodes:
        yield from ((x, x.origin) for x in node.inputs if isinstance(x.origin, Weight))
        if body := node.attrs.get("body"):
            yield from _constants(body.graph)
