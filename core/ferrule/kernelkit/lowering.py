"""Turns a program into launches, by one rule for each op."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ferrule.errors import BackendError
from ferrule.ir import Body, Dim, DType, Graph, Node, Tensor, TensorType, Weight
from ferrule.ir.dtypes import WRITABLE
from ferrule.ir.tensor import State
from ferrule.kernelkit.heap import Heap, aligned
from ferrule.kernelkit.kernel import Kernel, portable_kernels
from ferrule.kernelkit.launch import Launch, Size, Values, View
from ferrule.kernelkit.layouts import GROUP, format_of
from ferrule.plugin import ALIGNMENT, Program

Argument = Tensor | View | Size | int | float

_WHOLE = int, np.integer, np.bool_
_TAKES: dict[str, tuple[str, tuple[type, ...]]] = {
    **dict.fromkeys(("In", "Out"), ("a tensor or a View", (Tensor, View))),
    **dict.fromkeys(("uint", "Constant"), ("an integer", _WHOLE)),
    "float": ("a number", (float, np.floating, *_WHOLE)),
    "Size": ("a Size or an integer", (Size, *_WHOLE)),
    "Values": ("a tensor", (Tensor,)),
}
"""What a rule passes for each kind of parameter. The stream supplies the other kinds."""


@dataclass(frozen=True)
class Rule:
    """Adds a node's launches. `attributes` are those that it honours; any other is declined."""

    lower: Callable[[Lowering, Node], None]
    attributes: tuple[str, ...] = ()
    declines: Callable[[Node], str | None] = lambda node: None


@dataclass(frozen=True)
class Loop:
    count: View
    index: View
    limit: int
    body: Sequence[Launch | Loop]


class Lowering:
    """What a rule works with. A tensor may stand for any `In`, `Out` or `Values` argument."""

    def __init__(
        self,
        program: Program,
        rule_for: Callable[[Node], Rule | str],
        heap: Heap,
        threads: int,
        deterministic: bool,
    ) -> None:
        self.threads = threads
        """In a work group of a portable kernel: a power of two."""
        self.deterministic = deterministic
        self.scratch_bytes = ALIGNMENT
        self._program = program
        self._rule_for = rule_for
        self._heap = heap
        self._operands: dict[Tensor, Tensor] = {}
        self._temporaries: dict[Tensor, View] = {}
        self._tables: dict[bytes, View] = {}
        self._counters: dict[int, View] = {}
        self._steps: list[Launch | Loop] = []
        self._scratch_used = 0
        self._node: Node

    def launch(self, kernel: Kernel | str, groups: Size | int, /, **arguments: Argument) -> None:
        """Adds a launch of a kernel, or of the portable one with that name. The argument
        `threads` sets the size of its work groups."""
        kernel = portable_kernels()[kernel] if isinstance(kernel, str) else kernel
        threads = self._threads(arguments)
        arguments.pop("threads", None)
        _check_arguments(kernel, arguments)
        fields: list[View | int | float | None] = []
        for parameter in kernel.parameters:
            given = arguments.get(parameter.name)
            fields += [None] if given is None else self._fields(parameter.kind, given)
        self._steps.append(Launch(kernel, self._node, _size(groups), threads, tuple(fields)))

    def each(self, kernel: Kernel | str, count: Size | int, /, **arguments: Argument) -> None:
        """A launch with a thread for each of `count` items, which is also passed as `count`."""
        if "count" in arguments:
            raise BackendError("`each` passes `count` itself. For another value, use `launch`.")
        groups = _size(count).tiles(self._threads(arguments))
        self.launch(kernel, groups, count=count, **arguments)

    def scratch(self, nbytes: int) -> View:
        """Bytes that last until the node is done. They follow the buffers of a run."""
        view = View(1 + len(self._program.graph.states), self._scratch_used, nbytes)
        self._scratch_used += aligned(nbytes)
        self.scratch_bytes = max(self.scratch_bytes, self._scratch_used)
        return view

    def temporary(self, shape: Sequence[int | Dim], dtype: DType) -> Tensor:
        """Scratch as a tensor, for a rule that hands part of its work to another."""
        tensor = Tensor(TensorType(dtype, tuple(shape)), State("scratch"))
        self._temporaries[tensor] = self.scratch(tensor.type.nbytes)
        return tensor

    def table(self, rows: Sequence[Sequence[int]]) -> View:
        """Unsigned integers that are too many to pass as arguments."""
        data = np.array(rows, np.uint32).tobytes()
        if data not in self._tables:
            self._tables[data] = self._heap.put(np.frombuffer(data, np.uint8))
        return self._tables[data]

    def counters(self, count: int) -> View:
        """Words that start as zeros, and that each launch must leave so."""
        if count not in self._counters:
            self._counters[count] = self._heap.put(np.zeros(4 * count, np.uint8))
        return self._counters[count]

    def values(self, tensor: Tensor) -> Values:
        view = self.view(tensor)
        state = isinstance(view.buffer, int)
        groups = 0 if state else math.prod(tensor.type.bounds) // GROUP
        planes = tensor.dtype.quantized and not (state and tensor.dtype in WRITABLE)
        return Values(view, format_of(tensor.dtype, state=state), groups, state, planes)

    def lower(self, graph: Graph) -> list[Launch | Loop]:
        outer, self._steps = self._steps, []
        for node in graph.nodes:
            self._node, self._scratch_used = node, 0
            rule = self._rule_for(node)
            if isinstance(rule, str):
                raise BackendError(f"{node.op.name} cannot be compiled: {rule}.")
            rule.lower(self, node)
        steps, self._steps = self._steps, outer
        return steps

    def view(self, tensor: Tensor) -> View:
        if isinstance(tensor.origin, Weight):
            uploaded: View = self._program.weights[tensor]
            return uploaded
        slot = self._program.slots.get(tensor)
        if slot is None:
            return self._temporaries.get(tensor) or self.view(self._operands[tensor])
        return View(slot.buffer, slot.offset, tensor.type.nbytes)

    def _threads(self, arguments: dict[str, Argument]) -> int:
        threads = arguments.get("threads", self.threads)
        if not isinstance(threads, int) or threads < 1:
            raise BackendError(f"A launch's `threads` is a positive integer, not {threads!r}.")
        return threads

    def _fields(self, kind: str, argument: Argument) -> list[View | int | float]:
        if isinstance(argument, Tensor) and kind == "Values":
            values = self.values(argument)
            return [values.view, values.format, values.groups]
        if isinstance(argument, Tensor | View):
            return [self.view(argument) if isinstance(argument, Tensor) else argument]
        if isinstance(argument, Size):
            dim = 1 + self._program.graph.dims.index(argument.dim) if argument.dim else 0
            return [dim, argument.scale]
        if kind == "Size":
            return [0, int(argument)]
        return [float(argument) if kind == "float" else int(argument)]

    def _reshape(self, node: Node) -> None:
        if node.inputs[0] not in self._program.slots:
            self._copy(node.inputs[0], node.outputs[0])

    def _loop(self, node: Node) -> None:
        """Carried values live in the loop's outputs."""
        body: Body = node.attrs["body"]
        (count, *operands), (index, *parameters) = node.inputs, body.parameters
        self._operands.update(zip(parameters, operands, strict=True))
        for first, carried in zip(operands, node.outputs, strict=False):
            self._copy(first, carried)
        outer, self._steps = self._steps, self.lower(body.graph)
        self._node = node
        for result, carried in zip(body.results, node.outputs, strict=True):
            self._copy(result, carried)
        loop = Loop(self.view(count), self.view(index), node.attrs["limit"], self._steps)
        self._steps = [*outer, loop]

    def _copy(self, x: Tensor, y: Tensor) -> None:
        whole = {"run": 1, "x_stride": 1, "x_start": 0, "y_stride": 1, "y_start": 0}
        self.each("copy", Size.of(*y.shape), x=x, y=y, **whole)


STRUCTURAL = {
    "reshape": Rule(Lowering._reshape, ("shape",)),
    "scan": Rule(Lowering._loop, ("body", "limit")),
}


def _size(count: Size | int) -> Size:
    return count if isinstance(count, Size) else Size(count)


def _check_arguments(kernel: Kernel, arguments: dict[str, Argument]) -> None:
    kinds = {x.name: x.kind for x in kernel.parameters if x.kind in _TAKES}
    if kinds.keys() != arguments.keys():
        raise BackendError(
            f"Kernel {kernel.name} takes {', '.join(kinds)}."
            + "".join(f" It was not given {name}." for name in kinds if name not in arguments)
            + "".join(f" It does not take {name}." for name in arguments if name not in kinds)
        )
    for name, given in arguments.items():
        wanted, types = _TAKES[kinds[name]]
        if not isinstance(given, types):
            found = type(given).__name__
            raise BackendError(f"Kernel {kernel.name} takes {wanted} as {name}, and got {found}.")
        if isinstance(given, Size) and given.per != 1:
            raise BackendError(f"Kernel {kernel.name} cannot take a count of tiles as {name}.")
