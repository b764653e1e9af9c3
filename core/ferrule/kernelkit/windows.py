"""The launches of the ops over grids: `im2col`, `col2im`, `pool` and `interpolate`."""

from __future__ import annotations

import math

import numpy as np

from ferrule.ir import F32, Node, Tensor
from ferrule.ir.ops.resampling import side_taps
from ferrule.kernelkit.kernel import PORTABLE, read_defines
from ferrule.kernelkit.launch import Size
from ferrule.kernelkit.lowering import Argument, Lowering

_PAIRS = {
    "kernel": ("tall", "wide"),
    "stride": ("stride_down", "stride_across"),
    "padding": ("top", "left"),
    "dilation": ("gap_down", "gap_across"),
}


def _geometry(node: Node, grid: Tensor, windows: Tensor) -> dict[str, Argument]:
    names = ["height", "width", "channels", "down", "across"]
    sizes = [*grid.type.bounds[1:], *windows.type.bounds[1:3]]
    for attribute in _PAIRS.keys() & node.attrs.keys():
        names += _PAIRS[attribute]
        sizes += node.attrs[attribute]
    return dict(zip(names, sizes, strict=True))


def lower_im2col(kit: Lowering, node: Node) -> None:
    (x,), (y,) = node.inputs, node.outputs
    kit.each("im2col", Size.of(*y.shape), x=x, y=y, **_geometry(node, x, y))


def lower_col2im(kit: Lowering, node: Node) -> None:
    (x,), (y,) = node.inputs, node.outputs
    kit.each("col2im", Size.of(*y.shape), x=x, y=y, **_geometry(node, y, x))


def lower_pool(kit: Lowering, node: Node) -> None:
    (x,), (y,) = node.inputs, node.outputs
    op = read_defines(PORTABLE / "arithmetic.h")[
        "MAXIMUM" if node.attrs["mode"] == "max" else "ADD"
    ]
    kit.each("pool_windows", Size.of(*y.shape), x=x, y=y, op=op, **_geometry(node, x, y))


def lower_interpolate(kit: Lowering, node: Node) -> None:
    """A launch for each side, in the order that leaves less between them."""
    (x,), (y,) = node.inputs, node.outputs
    (_, height, width, _), (down, across) = x.type.bounds, node.attrs["size"]
    between, axes = ((down, width), (1, 2))
    if height * across < down * width:
        between, axes = (height, across), (2, 1)
    half = kit.temporary((x.shape[0], *between, x.width), F32)
    sides = side_taps(x.type.bounds, **node.attrs)
    for axis, source, target in zip(axes, (x, half), (half, y), strict=True):
        places, weights = sides[axis - 1]
        table = np.stack([places, weights.astype(np.float32).view(np.uint32)], -1)
        kit.each(
            "resample",
            Size.of(*target.shape),
            x=source,
            table=kit.table(table.reshape(-1, 2).tolist()),
            y=target,
            before=source.type.bounds[axis],
            after=len(places),
            inner=math.prod(source.type.bounds[axis + 1 :]),
            taps=places.shape[1],
        )
