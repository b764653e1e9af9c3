"""Turns a program into the native executor's list of kernel calls."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ferrule.ir import I32, Array, Body, Node, Tensor, Weight, delta_net, interpolate
from ferrule.ir.ops.experts import SCORINGS
from ferrule.ir.ops.gates import ACTIVATIONS
from ferrule.ir.ops.resampling import side_taps
from ferrule.plugin import Program
from ferrule_cpu import _native

_PLAIN = (
    *("exp", "log", "sqrt", "sin", "cos", "add", "sub", "mul", "div", "maximum", "less", "where"),
    *("matmul", "matmul_add", "scatter", "cache_write"),
    *("expert_matmul", "expert_sum", "causal_conv"),
    *("matmul_transposed", "expert_transposed", "outer_sum"),
    *("cross_entropy", "delta_rule_gradient"),
)

KERNELS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_PLAIN, ()),
    **dict.fromkeys(("reduce_sum", "reduce_max", "concat", "gather"), ("axis",)),
    **dict.fromkeys(("rms_norm", "norm_matmul", "delta_net"), ("eps",)),
    **dict.fromkeys(("glu", "expert_glu"), ("activation",)),
    **dict.fromkeys(("rope", "rope_write"), ("adjacent", "offset")),
    **dict.fromkeys(("attention", "sink_attention"), ("scale", "window")),
    **dict.fromkeys(("span_attention", "span_attention_gradient"), ("scale",)),
    "cast": ("dtype",),
    "col2im": ("kernel", "stride", "padding"),
    "hadamard": ("size",),
    "im2col": ("kernel", "stride", "padding", "dilation"),
    "interpolate": ("size", "mode", "align_corners", "antialias"),
    "narrow": ("axis", "start", "stop"),
    "norm_glu": ("eps", "activation"),
    "pool": ("kernel", "stride", "mode"),
    "reshape": ("shape",),
    "route": ("k", "scoring", "normalize", "scale"),
    "scan": ("body", "limit"),
    "top_k": ("k",),
    "transpose": ("axes",),
}
"""The ops that this backend runs, with the attributes that it honours, in each kernel's order."""

FORMATS = {
    *("i32", "f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k"),
    *("q5_k", "q6_k", "iq4_nl", "iq4_xs", "iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs"),
    *("iq1_s", "iq1_m", "tq1_0", "tq2_0", "mxfp4", "nvfp4"),
}
"""The types that `format.cpp` has. Any other is declined, and so decoded to f32."""

_NAMED = {"activation": ACTIVATIONS, "scoring": SCORINGS, "mode": ("mean", "max")}


@dataclass(frozen=True)
class Resident:
    """A weight in this process's memory."""

    data: Array
    packed: bool = False

    def argument(self, weight: Weight) -> _native.Argument:
        address = self.data.ctypes.data
        return _native.Argument(-1, address, weight.dtype.gguf_id, self.packed, weight.shape, -1)


def words(array: Array) -> _native.Argument:
    """A flat array of int32, which must outlive the call that it is given to."""
    return _native.Argument(-1, array.ctypes.data, I32.gguf_id, False, array.shape, -1)


def run_once(
    library: _native.Library,
    pool: _native.Pool,
    kernel: str,
    inputs: Sequence[_native.Argument],
    output: _native.Argument,
    *attrs: float,
) -> None:
    executor = _native.Executor()
    executor.add_call(library, kernel, inputs, [output], attrs)
    executor.run(pool, (), ())


class Lowering:
    def __init__(self, program: Program, library: _native.Library, deterministic: bool) -> None:
        self._program = program
        self._deterministic = deterministic
        self._library = library
        self._operands: dict[Tensor, Tensor] = {}

    def lower(self, nodes: Iterable[Node]) -> _native.Executor:
        executor = _native.Executor()
        for node in nodes:
            if node.op.name == "scan":
                self._loop(executor, node, node.attrs["body"])
            elif node.op.name != "reshape":
                attrs = _numbers(node) + [float(self._deterministic)] * (node.op is delta_net)
                self._call(executor, node.op.name, node.inputs, node.outputs, attrs)
            elif not self.is_free(node):
                self._call(executor, "copy", node.inputs, node.outputs)
        return executor

    def is_free(self, node: Node) -> bool:
        """Whether it needs no kernel: a reshape that shares its input's slot."""
        return node.op.name == "reshape" and node.inputs[0] in self._program.slots

    def _loop(self, executor: _native.Executor, node: Node, body: Body) -> None:
        (count, *operands), (index, *parameters) = node.inputs, body.parameters
        self._operands.update(zip(parameters, operands, strict=True))
        step = self.lower(body.graph.nodes)
        for first, result, carried in zip(operands, body.results, node.outputs, strict=False):
            self._call(executor, "copy", [first], [carried])
            self._call(step, "copy", [result], [carried])
        executor.add_loop(self._argument(count), self._argument(index), node.attrs["limit"], step)

    def _call(
        self,
        executor: _native.Executor,
        kernel: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        attrs: Sequence[float] = (),
    ) -> None:
        arguments = [[self._argument(tensor) for tensor in side] for side in (inputs, outputs)]
        executor.add_call(self._library, kernel, arguments[0], arguments[1], attrs)

    def _argument(self, tensor: Tensor) -> _native.Argument:
        if isinstance(tensor.origin, Weight):
            resident: Resident = self._program.weights[tensor]
            return resident.argument(tensor.origin)
        slot = self._program.slots.get(tensor)
        if slot is None:
            return self._argument(self._operands[tensor])
        dim = self._program.graph.dims.index(tensor.type.dim) if tensor.type.dim else -1
        return _native.Argument(
            slot.buffer, slot.offset, tensor.dtype.gguf_id, False, tensor.type.bounds, dim
        )


def _numbers(node: Node) -> list[float]:
    numbers: list[float] = []
    if node.op is interpolate:
        sides = side_taps(node.inputs[0].type.bounds, **node.attrs)
        numbers += (side.places.shape[1] for side in sides)
        for side in sides:
            numbers += np.stack(side, -1).ravel().tolist()
        return numbers
    for name in KERNELS[node.op.name]:
        value = node.attrs[name]
        if name in ("axes", "kernel", "stride", "padding", "dilation"):
            numbers.extend(value)
        elif name == "axis":
            numbers.append(value % len(node.inputs[0].shape))
        elif name in _NAMED:
            numbers.append(_NAMED[name].index(value))
        elif name != "dtype":  # The output has it.
            numbers.append(float(value))
    return numbers
