"""What the dialect does itself, because drivers are free to do it badly, and the decoders."""

import numpy as np
import pytest

from ferrule import ir
from ferrule.conformance.draws import random_weight
from ferrule.ir.dtypes import WEIGHT_TYPES
from ferrule.kernelkit import heap
from tests.ir.weights import gguf_values


def test_sines_are_right_at_any_angle(compile):
    rng = np.random.default_rng(0)
    angles = np.float32(rng.choice([-1, 1], 50000) * 2 ** rng.uniform(-30, 127.9, 50000))
    angles[:20000] = rng.uniform(-20, 20, 20000)
    x = ir.input("x", angles.shape)
    outputs = compile(ir.Graph({"sin": ir.sin(x), "cos": ir.cos(x)}))(x=angles)
    for name, actual in outputs.items():
        np.testing.assert_allclose(actual, getattr(np, name)(angles.astype(float)), 0, 2e-7)


@pytest.mark.parametrize("width", [2, 3])
def test_halves_round_to_the_nearest(compile, width):
    """Every half, every midpoint between two, and the floats on each side of those."""
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    middles = (halves + np.append(halves[1:], np.float32(65536))) / 2
    values = [halves, middles, np.nextafter(middles, 0), np.nextafter(middles, np.inf)]
    values = np.concatenate([*values, [np.inf, np.nan, 1e30, 1e-30]], dtype=np.float32)
    values = np.resize([values, -values], (2 * len(values) // width + 1, width))
    pool = ir.state("pool", values.shape, ir.F16)
    stored = ir.scatter(pool, ir.constant(range(len(values))), ir.constant(values))
    actual = compile(ir.Graph({"y": ir.cast(stored, dtype=ir.F32)}))()["y"]
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(actual, values.astype(np.float16))


@pytest.mark.parametrize("dtype", WEIGHT_TYPES, ids=str)
def test_repacked_weights_decode_exactly_as_in_the_gguf_package(compile, monkeypatch, dtype):
    monkeypatch.setattr(heap, "_SLICE_BLOCKS", 5)
    weight = random_weight(np.random.default_rng(0), dtype, 7, 3 * max(dtype.block, 32))
    actual = compile(ir.Graph({"y": ir.cast(ir.constant(weight), dtype=ir.F32)}))()["y"]
    np.testing.assert_array_equal(actual, gguf_values(weight))
