"""The ops over grids against torch, as references and as decompositions."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

from ferrule import GraphError, ir
from ferrule.conformance.draws import normal
from tests.ir.test_ops import on_primitives

WINDOWS = [
    {"kernel": (3, 3), "stride": (1, 1), "padding": (1, 1)},
    {"kernel": (4, 2), "stride": (4, 2), "padding": (0, 0)},
    {"kernel": (2, 5), "stride": (3, 2), "padding": (2, 3)},
    {"kernel": (1, 1), "stride": (2, 1), "padding": (0, 0)},
]


def draw(*shape):
    return normal(np.random.default_rng(shape), *shape)


def planes(x):
    return torch.tensor(x).double().permute(0, 3, 1, 2)


def assert_gives(build, x, expected):
    graph = ir.Graph({"y": build(ir.input("x", [ir.Dim("images", 3), *x.shape[1:]]))})
    for form in (graph, on_primitives(graph)):
        y = ir.evaluate(form, {"x": x})["y"]
        np.testing.assert_allclose(y, expected.permute(0, 2, 3, 1).float(), atol=1e-5, strict=True)


@pytest.mark.parametrize("dilation", [(1, 1), (2, 3)])
@pytest.mark.parametrize("windows", WINDOWS, ids=str)
def test_im2col_is_unfold_and_makes_a_convolution(windows, dilation):
    x, attrs = draw(2, 9, 8, 3), {**windows, "dilation": dilation}
    rest = {name: pair for name, pair in attrs.items() if name != "kernel"}
    w = draw(4, 3, *attrs["kernel"])
    convolved = torch.conv2d(planes(x), torch.tensor(w).double(), **rest)
    columns = functional.unfold(planes(x), attrs["kernel"], **rest)
    assert_gives(lambda x: ir.im2col(x, **attrs), x, columns.unflatten(2, convolved.shape[2:]))
    flat = ir.constant(w.reshape(4, -1))
    assert_gives(lambda x: ir.matmul(ir.im2col(x, **attrs), flat), x, convolved)


@pytest.mark.parametrize("windows", WINDOWS, ids=str)
def test_col2im_is_fold_and_makes_a_transposed_convolution(windows):
    kernel, rest = windows["kernel"], {name: windows[name] for name in ("stride", "padding")}
    x, w = draw(2, 4, 5, 3), draw(3, 2, *kernel)
    spread = torch.conv_transpose2d(planes(x), torch.tensor(w).double(), **rest)
    flat = ir.constant(w.reshape(3, -1).T)
    assert_gives(lambda x: ir.col2im(ir.matmul(x, flat), **windows), x, spread)
    columns = draw(2, 4, 5, w[0].size)
    folded = functional.fold(planes(columns).flatten(2), spread.shape[2:], kernel, **rest)
    assert_gives(lambda x: ir.col2im(x, **windows), columns, folded)


@pytest.mark.parametrize("mode", ["mean", "max"])
@pytest.mark.parametrize("windows", WINDOWS, ids=str)
def test_pool_equals_torch(windows, mode):
    x, kernel, stride = draw(2, 9, 8, 3), windows["kernel"], windows["stride"]
    pool = functional.max_pool2d if mode == "max" else functional.avg_pool2d
    expected = pool(planes(x), kernel, stride)
    assert_gives(lambda x: ir.pool(x, kernel=kernel, stride=stride, mode=mode), x, expected)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_interpolate_equals_torch(mode, align_corners, antialias):
    attrs = {"mode": mode, "align_corners": align_corners, "antialias": antialias}
    for old, new in itertools.product([(1, 2), (7, 5), (16, 37)], [(1, 2), (7, 9), (20, 3)]):
        x = draw(2, *old, 3)
        expected = functional.interpolate(planes(x), new, **attrs)
        assert_gives(lambda x, new=new: ir.interpolate(x, size=new, **attrs), x, expected)


@pytest.mark.parametrize(
    ("op", "attrs", "message"),
    [
        (ir.im2col, {"kernel": 3}, "kernel must be a tuple of two integers"),
        (ir.im2col, {"kernel": (0, 1)}, "from 1 to"),
        (ir.im2col, {"kernel": (2.0, 1)}, "two integers"),
        (ir.im2col, {"kernel": (1, 1), "stride": (1, 2**31)}, "stride must be"),
        (ir.im2col, {"kernel": (1, 1), "padding": (-1, 0)}, "padding must be"),
        (ir.im2col, {"kernel": (1, 1), "padding": (2**30, 0)}, "a padded side may be at most"),
        (ir.im2col, {"kernel": (3, 3), "dilation": (2, 1)}, r"\(5, 3\) does not fit in \(4, 5\)"),
        (ir.col2im, {"kernel": (2, 2)}, "no whole number of windows"),
        (ir.col2im, {"kernel": (2, 3), "padding": (3, 0)}, "leaves nothing"),
        (ir.pool, {"kernel": (1, 6), "stride": (1, 1)}, "does not fit"),
        (ir.pool, {"kernel": (1, 1), "stride": (1, 1), "mode": "sum"}, "mean or max"),
        (ir.interpolate, {"size": (4, 0)}, "size must be"),
        (ir.interpolate, {"size": (4, 4), "mode": "nearest"}, "bilinear or bicubic"),
        (ir.interpolate, {"size": (4, 4), "antialias": "no"}, "are bools"),
    ],
)
def test_malformed_sizes_are_refused(op, attrs, message):
    with pytest.raises(GraphError, match=message):
        op(ir.input("x", [1, 4, 5, 6]), **attrs)
    with pytest.raises(GraphError, match="batch, height, width, channels"):
        op(ir.input("x", [4, 5, 6]), **attrs)
