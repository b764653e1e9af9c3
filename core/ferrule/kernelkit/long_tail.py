"""The rules that launch the portable kernels: every primitive, and most composites."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ferrule import ir
from ferrule.ir import Node, Tensor
from ferrule.kernelkit.delta_gradient import declines_delta_gradient, lower_delta_gradient
from ferrule.kernelkit.kernel import PORTABLE, read_defines
from ferrule.kernelkit.launch import Size
from ferrule.kernelkit.layouts import format_of
from ferrule.kernelkit.lowering import Argument, Lowering, Rule
from ferrule.kernelkit.outer_sum import lower_outer_sum
from ferrule.kernelkit.recurrent import lower_causal_conv, lower_delta_net
from ferrule.kernelkit.selection import lower_route, lower_top_k
from ferrule.kernelkit.spans import lower_span_attention, lower_span_gradient
from ferrule.kernelkit.windows import lower_col2im, lower_im2col, lower_interpolate, lower_pool

_VALUES_PER_THREAD = 8


def _code(name: str, x: Tensor) -> int:
    code = read_defines(PORTABLE / "arithmetic.h")
    return code[name.upper()] | (code["INTEGERS"] if x.dtype is ir.I32 else 0)


def activation_code(name: str) -> int:
    return read_defines(PORTABLE / "activations.h")[name.upper()]


def _count(x: Tensor) -> Size:
    return Size.of(*x.shape)


def _strides(bounds: Sequence[int]) -> list[int]:
    return [math.prod(bounds[axis + 1 :]) * (length > 1) for axis, length in enumerate(bounds)]


def _walk(kit: Lowering, y: Tensor, *strides: Sequence[int]) -> dict[str, Argument]:
    """For each axis of `y`, last first: its length, and its stride in up to three operands."""
    bounds = y.type.bounds
    columns = [[0] * (len(bounds) - len(each)) + list(each) for each in strides]
    same = all(column == _strides(bounds) for column in columns)
    rows = [(*row, 0, 0)[:4] for row in zip(bounds, *columns, strict=True) if row[0] > 1]
    return {"axes": kit.table(rows[::-1] or [(1, 0, 0, 0)]), "rank": 0 if same else len(rows)}


def _broadcast(kit: Lowering, node: Node) -> dict[str, Argument]:
    return _walk(kit, node.outputs[0], *(_strides(x.type.bounds) for x in node.inputs))


def _unary(kit: Lowering, node: Node) -> None:
    (x,), (y,) = node.inputs, node.outputs
    kit.each("unary", _count(y), x=x, y=y, op=_code(node.op.name, x))


def _cast(kit: Lowering, node: Node) -> None:
    (x,), (y,) = node.inputs, node.outputs
    if ir.I32 in (x.dtype, y.dtype):
        _unary(kit, node)
    else:
        kit.each("decode", _count(y), x=x, y=y, run=1, y_stride=1, y_start=0)


def _binary(kit: Lowering, node: Node) -> None:
    (a, b), (y,) = node.inputs, node.outputs
    kit.each("binary", _count(y), a=a, b=b, y=y, op=_code(node.op.name, a), **_broadcast(kit, node))


def _where(kit: Lowering, node: Node) -> None:
    (condition, a, b), (y,) = node.inputs, node.outputs
    kit.each("choose", _count(y), condition=condition, a=a, b=b, y=y, **_broadcast(kit, node))


def _glu(kit: Lowering, node: Node) -> None:
    (gate, up), (y,) = node.inputs, node.outputs
    activation = activation_code(node.attrs["activation"])
    kit.each("glu", _count(y), gate=gate, up=up, y=y, activation=activation)


def _hadamard(kit: Lowering, node: Node) -> None:
    (x,), (y,), size = node.inputs, node.outputs, node.attrs["size"]
    kit.each("hadamard", _count(y), x=x, y=y, size=size, factor=size**-0.5)


def _team(kit: Lowering, length: int) -> int:
    """How many threads share one sum. The length alone decides, and so fixes the sum's order."""
    return min(kit.threads, 1 << (length // _VALUES_PER_THREAD).bit_length())


def _around(x: Tensor, axis: int) -> tuple[int | ir.Dim, int]:
    """An axis, and the number of values in one step along it."""
    axis %= len(x.shape)
    return x.shape[axis], math.prod(x.type.bounds[axis + 1 :])


def _reduce(kit: Lowering, node: Node) -> None:
    (x,), (y,) = node.inputs, node.outputs
    axis, inner = _around(x, node.attrs["axis"])
    length = Size.of(axis)
    team = _team(kit, length.limit)
    op = _code("add" if node.op is ir.reduce_sum else "maximum", x)
    groups = _count(y).tiles(kit.threads // team)
    kit.launch(
        "reduce", groups, x=x, y=y, op=op, team=team, count=_count(y), terms=length, inner=inner
    )


def _matmul(kit: Lowering, node: Node) -> None:
    (x, w), (y,) = node.inputs, node.outputs
    team = _team(kit, x.width)
    kit.launch(
        "product",
        _count(y).tiles(kit.threads // team),
        x=x,
        w=w,
        y=y,
        team=team,
        count=_count(y),
        rows=Size.of(w.shape[-2]),
        width=x.width,
        batch=x.type.bounds[-2] if len(w.shape) > 2 else 0,
    )


def _rms_norm(kit: Lowering, node: Node) -> None:
    (x, gain), (y,) = node.inputs, node.outputs
    rows = Size.of(*x.shape[:-1])
    eps = node.attrs["eps"]
    kit.launch(
        "rms_norm", rows, x=x, gain=gain, y=y, rows=rows, width=Size.of(x.shape[-1]), eps=eps
    )


def _transpose(kit: Lowering, node: Node) -> None:
    (x,), (y,) = node.inputs, node.outputs
    strides = _strides(x.type.bounds)
    walk = _walk(kit, y, [strides[axis] for axis in node.attrs["axes"]])
    kit.each("permute", _count(y), x=x, y=y, **walk)


def _run(x: Tensor, axis: int) -> int:
    return math.prod(x.type.bounds[axis % len(x.shape) :])


def _narrow(kit: Lowering, node: Node) -> None:
    (x,), (y,), axis = node.inputs, node.outputs, node.attrs["axis"]
    run, start = _run(y, axis), node.attrs["start"] * _around(x, axis)[1]
    source = {"x_stride": _run(x, axis), "x_start": start}
    kit.each("copy", _count(y), x=x, y=y, run=run, y_stride=run, y_start=0, **source)


def _concat(kit: Lowering, node: Node) -> None:
    (y,), axis, start = node.outputs, node.attrs["axis"], 0
    for x in node.inputs:
        run, target = _run(x, axis), {"y_stride": _run(y, axis), "y_start": start}
        if x.dtype is y.dtype:
            kit.each("copy", _count(x), x=x, y=y, run=run, x_stride=run, x_start=0, **target)
        else:
            kit.each("decode", _count(x), x=x, y=y, run=run, **target)
        start += run


def _gather(kit: Lowering, node: Node) -> None:
    (table, indices), (y,) = node.inputs, node.outputs
    axis, inner = _around(table, node.attrs["axis"])
    sizes = {"rows": Size.of(axis), "picks": _count(indices)}
    kit.each("gather", _count(y), table=table, indices=indices, y=y, inner=inner, **sizes)


def _turn(node: Node, x: Tensor, angles: Sequence[Tensor]) -> dict[str, Argument]:
    """With no angles, no pair turns, and `x` only fills their places."""
    cosines, sines = angles or (x, x)
    return {
        "x": x,
        "width": x.width,
        "cosines": cosines,
        "sines": sines,
        "pairs": cosines.width if angles else 0,
        "adjacent": node.attrs.get("adjacent", False),
        "offset": node.attrs.get("offset", 0),
    }


def _rope(kit: Lowering, node: Node) -> None:
    (x, *angles), (y,) = node.inputs, node.outputs
    kit.each("rope", _count(y), y=y, heads=x.type.bounds[1], **_turn(node, x, angles))


def _store(kit: Lowering, node: Node) -> None:
    """A scatter is a cache write with one head and pages of one row."""
    if node.op is ir.scatter:
        (pool, slots, x), angles = node.inputs, list[Tensor]()
        heads, page_size, capacity = 1, 1, Size.of(*pool.shape[:-1])
    else:
        pool, x, slots, *angles = node.inputs
        _, heads, page_size, _ = pool.type.bounds
        capacity = Size.of(pool.shape[0], page_size)
    unit = 2 if pool.dtype is ir.F16 and x.width % 2 == 0 else pool.dtype.block
    kit.each(
        "store_rows",
        Size.of(*x.shape[:-1], x.width // unit),
        pool=pool,
        slots=slots,
        UNIT=unit,
        FORMAT=format_of(pool.dtype, state=True),
        heads=heads,
        page_size=page_size,
        capacity=capacity,
        **_turn(node, x, angles),
    )


def _cross_entropy(kit: Lowering, node: Node) -> None:
    (logits, targets), (slopes, losses) = node.inputs, node.outputs
    given = {"logits": logits, "targets": targets, "slopes": slopes, "losses": losses}
    kit.launch("cross_entropy", _count(losses), width=logits.width, tokens=_count(losses), **given)


LONG_TAIL = {
    **dict.fromkeys(("exp", "log", "sqrt", "sin", "cos"), Rule(_unary)),
    **dict.fromkeys(("add", "sub", "mul", "div", "maximum", "less"), Rule(_binary)),
    **dict.fromkeys(("reduce_sum", "reduce_max"), Rule(_reduce, ("axis",))),
    **dict.fromkeys(("scatter", "cache_write"), Rule(_store)),
    "cast": Rule(_cast, ("dtype",)),
    "concat": Rule(_concat, ("axis",)),
    "gather": Rule(_gather, ("axis",)),
    "matmul": Rule(_matmul),
    "narrow": Rule(_narrow, ("axis", "start", "stop")),
    "rms_norm": Rule(_rms_norm, ("eps",)),
    "rope": Rule(_rope, ("adjacent", "offset")),
    "rope_write": Rule(_store, ("adjacent", "offset")),
    "glu": Rule(_glu, ("activation",)),
    "hadamard": Rule(_hadamard, ("size",)),
    "route": Rule(lower_route, ("k", "scoring", "normalize", "scale")),
    "causal_conv": Rule(lower_causal_conv),
    "delta_net": Rule(lower_delta_net, ("eps",)),
    "delta_rule_gradient": Rule(lower_delta_gradient, declines=declines_delta_gradient),
    "span_attention": Rule(lower_span_attention, ("scale",)),
    "span_attention_gradient": Rule(lower_span_gradient, ("scale",)),
    "outer_sum": Rule(lower_outer_sum),
    "cross_entropy": Rule(_cross_entropy),
    "im2col": Rule(lower_im2col, ("kernel", "stride", "padding", "dilation")),
    "col2im": Rule(lower_col2im, ("kernel", "stride", "padding")),
    "pool": Rule(lower_pool, ("kernel", "stride", "mode")),
    "interpolate": Rule(lower_interpolate, ("size", "mode", "align_corners", "antialias")),
    "top_k": Rule(lower_top_k, ("k",)),
    "transpose": Rule(_transpose, ("axes",)),
    "where": Rule(_where),
}
