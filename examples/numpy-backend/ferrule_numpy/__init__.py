"""A Ferrule backend in NumPy. It has only the primitives; Ferrule decomposes all else into them."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule import ir, plugin
from ferrule.ir import Array

NAME = "numpy"


def matmul(x: Array, w: Array) -> Array:
    """One dot product for each result, so a row's bits do not depend on the rest of its batch."""
    return np.asarray(np.vecdot(x[..., None, :], w if w.ndim == 2 else w[..., None, :, :]))


def reduce_max(x: Array, axis: int) -> Array:
    lowest = -np.inf if x.dtype.kind == "f" else -(2**31)  # The result for an empty axis.
    return np.asarray(np.max(x, axis, keepdims=True, initial=lowest))


def in_range(indices: Array, length: int) -> Array:
    """NumPy would count a negative index from the end."""
    if (bad := indices[(indices < 0) | (indices >= length)]).size:
        raise plugin.InputError(f"An index is out of range: {bad[0]} is outside 0 to {length - 1}.")
    return indices


# An op that is a function of its inputs' values needs only a line here, and its attributes below.
KERNELS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else a // b,
    **{name: getattr(np, name) for name in ("maximum", "less", "exp", "log", "sqrt", "sin", "cos")},
    "where": np.where,
    "cast": lambda x, dtype: x,  # Storing the result converts it.
    "reduce_sum": lambda x, axis: np.sum(x, axis, keepdims=True),
    "reduce_max": reduce_max,
    "matmul": matmul,
    "top_k": lambda x, k: np.argsort(-x, stable=True)[..., :k],
    "reshape": lambda x, shape: x,  # Storing the result shapes it.
    "transpose": lambda x, axes: x.transpose(axes),
    "narrow": lambda x, start, stop, axis: x.swapaxes(0, axis)[start:stop].swapaxes(0, axis),
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
}
ATTRIBUTES = {
    **{name: {"axis"} for name in ("reduce_sum", "reduce_max", "concat", "gather")},
    "cast": {"dtype"},
    "top_k": {"k"},
    "reshape": {"shape"},
    "transpose": {"axes"},
    "narrow": {"start", "stop", "axis"},
    "scan": {"body", "limit"},
}


class Buffer:
    def __init__(self, nbytes: int) -> None:
        self.bytes = np.zeros(nbytes, np.uint8)

    def write(self, offset: int, data: Array) -> None:
        self.bytes[offset : offset + len(data)] = data

    def read(self, offset: int, data: Array) -> None:
        data[:] = self.bytes[offset : offset + len(data)]


class Run:
    """One run of a program: finds each tensor in its slot, and computes the nodes in order."""

    def __init__(self, program: plugin.Program, buffers: Any, extents: Sequence[int]) -> None:
        self.slots, self.buffers = program.slots, buffers
        self.constants = dict(program.weights)
        self.extents = {dim.name: n for dim, n in zip(program.graph.dims, extents, strict=True)}

    def stored(self, tensor: ir.Tensor) -> Array:
        """A view of a tensor's bytes."""
        slot, nbytes = self.slots[tensor], tensor.dtype.nbytes(tensor.type.resolve(self.extents))
        return np.asarray(self.buffers[slot.buffer].bytes[slot.offset : slot.offset + nbytes])

    def load(self, tensor: ir.Tensor) -> Array:
        if tensor in self.constants:
            return np.asarray(self.constants[tensor])
        return tensor.dtype.decode(self.stored(tensor), tensor.type.resolve(self.extents))

    def store(self, tensor: ir.Tensor, values: Array) -> None:
        self.stored(tensor)[:] = tensor.dtype.encode(values)

    def compute(self, graph: ir.Graph) -> None:
        for node in graph.nodes:
            if node.op.name == "scan":
                self.scan(node, **node.attrs)
            elif node.op.name == "scatter":
                self.scatter(*node.inputs)
            elif node.op.name == "gather":
                self.store(node.outputs[0], self.gather(node, **node.attrs))
            else:
                results = KERNELS[node.op.name](*map(self.load, node.inputs), **node.attrs)
                self.store(node.outputs[0], results)

    def gather(self, node: ir.Node, axis: int) -> Array:
        """A state may be a whole KV cache, so only the rows that are wanted are decoded."""
        table, indices = node.inputs
        shape = table.type.resolve(self.extents)
        at = in_range(self.load(indices), shape[axis])
        if table in self.constants or axis in (-1, len(shape) - 1):
            return np.asarray(self.load(table).take(at, axis))
        rows = self.stored(table).reshape(*shape[:-1], table.dtype.nbytes([table.width]))
        rows = rows.take(at, axis)
        return table.dtype.decode(rows.reshape(-1), (*rows.shape[:-1], table.width))

    def scatter(self, pool: ir.Tensor, indices: ir.Tensor, rows: ir.Tensor) -> None:
        """In place, and in the pool's own type."""
        stored = self.stored(pool).reshape(-1, pool.dtype.nbytes([pool.width]))
        if len(at := in_range(self.load(indices).reshape(-1), len(stored))):
            stored[at] = pool.dtype.encode(self.load(rows)).reshape(len(at), -1)

    def scan(self, node: ir.Node, body: ir.Body, limit: int) -> None:
        """The carried values live in the node's outputs, which are the body's first parameters."""
        (count, *operands), (index, *parameters) = node.inputs, body.parameters
        for parameter, operand in zip(parameters, operands, strict=True):
            if parameter not in self.slots:
                self.constants[parameter] = self.constants[operand]
        for carried, first in zip(node.outputs, operands, strict=False):
            self.store(carried, self.load(first))
        for step in range(min(self.load(count).item(), limit)):
            self.store(index, np.array(step))
            self.compute(body.graph)
            for carried, result in zip(node.outputs, body.results, strict=True):
                self.store(carried, self.load(result))


class Executable:
    def __init__(self, program: plugin.Program) -> None:
        self.program = program

    def run(self, buffers: Sequence[plugin.Buffer], extents: Sequence[int]) -> None:
        try:
            with np.errstate(all="ignore"):  # Infinities and NaNs are results like any other.
                Run(self.program, buffers, extents).compute(self.program.graph)
        except MemoryError as error:
            raise plugin.OutOfMemoryError(f"{NAME} has no room to compute: {error}") from None


class Device:
    def declines(self, node: ir.Node) -> str | None:
        if node.op.name not in (*KERNELS, "gather", "scatter", "scan"):
            return "there is no kernel for it"
        if unknown := node.attrs.keys() - ATTRIBUTES.get(node.op.name, ()):
            return f"its attribute {min(unknown)} is not implemented"
        return None

    def allocate(self, nbytes: int) -> Buffer:
        try:
            return Buffer(nbytes)
        except (MemoryError, ValueError):
            raise plugin.OutOfMemoryError(f"{NAME} cannot allocate {nbytes:,} bytes.") from None

    def upload(self, weight: ir.Weight, matrix: bool) -> Array:
        """Decodes every format. A fast backend keeps `weight.data`, and decodes in its kernels."""
        try:
            return weight.values()
        except MemoryError:
            raise plugin.OutOfMemoryError(f"{NAME} has no room for {weight.name}.") from None

    def measure(self, weights: Sequence[Any], programs: object) -> tuple[int, int]:
        """The bytes that `upload` would take, and of scratch. Models are fitted by these."""
        return sum(4 * math.prod(weight.shape) for weight, _ in weights), 0

    def compile(self, program: plugin.Program) -> Executable:
        return Executable(program)

    def close(self) -> None:
        """It holds nothing: buffers and weights go with their last references."""


class Backend:
    name = NAME
    api_version = 1

    def devices(self) -> list[plugin.DeviceInfo]:
        # For real hardware, drop `software`, and give a `priority` once it beats the CPU.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return [plugin.DeviceInfo(NAME, 0, f"NumPy {np.__version__}", memory, software=True)]

    def open(self, info: plugin.DeviceInfo, options: plugin.DeviceOptions) -> Device:
        """Its kernels are deterministic and use one thread, which honours any options."""
        return Device()


@plugin.hookimpl
def ferrule_backend() -> plugin.Backend:
    return Backend()
