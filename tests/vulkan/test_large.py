"""Tensors past one descriptor's range, launches past one axis of the grid, and other sizes that
the conformance suite does not reach."""

import numpy as np
import pytest

from ferrule import ir
from ferrule.conformance.draws import normal, random_weight
from ferrule.conformance.paged_batch import PagedBatch
from ferrule.ir.ops import fused
from tests.ir.weights import gguf_values


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("dtype", [ir.F16, ir.Q8_0, ir.Q6_K], ids=str)
@pytest.mark.parametrize("tokens", [1, 20])
def test_small_windows_change_no_bit_of_a_product(compile, rng, dtype, tokens):
    w = ir.constant(random_weight(rng, dtype, 90, 256))
    x, rows = ir.input("x", [tokens, 256]), ir.input("rows", [3], ir.I32)
    graph = ir.Graph({"y": ir.exp(ir.matmul(x, w) / 100), "picked": ir.gather(w, rows)})
    inputs = {"x": normal(rng, tokens, 256), "rows": [89, 0, 45]}
    whole, windowed = compile(graph)(**inputs), compile(graph, window=16384)(**inputs)
    np.testing.assert_array_equal(windowed["picked"], gguf_values(w.origin)[inputs["rows"]])
    np.testing.assert_array_equal(windowed["y"], whole["y"])


@pytest.mark.parametrize("dtype", [ir.F16, ir.Q8_0], ids=str)
def test_small_windows_change_no_bit_of_attention(compile, dtype):
    batch = PagedBatch(((131, 3), (70, 1)), 32, 32, dtype, dtype, kv_heads=1)
    inputs = batch.inputs()
    graph = batch.graph(inputs)
    windowed = compile(graph, window=8192)(**inputs)["out"]
    np.testing.assert_allclose(windowed, ir.evaluate(graph, inputs)["out"], atol=1e-2)
    np.testing.assert_array_equal(windowed, compile(graph)(**inputs)["out"])


def test_a_weight_past_the_drivers_own_range(compile, rng):
    """Lavapipe's descriptors reach 128 MiB."""
    rows, width = 17000, 4096
    halves = np.tile(normal(rng, 17, width).astype(np.float16), (rows // 17, 1))
    halves[:, 0] = np.arange(rows) % 2000
    w = ir.constant(ir.Weight("w", ir.F16, (rows, width), halves.reshape(-1).view(np.uint8)))
    assert w.type.nbytes > 128 << 20
    x = normal(rng, width)
    graph = ir.Graph({"y": ir.matmul(ir.constant(x), w), "last": ir.gather(w, ir.constant(16999))})
    outputs = compile(graph)()
    np.testing.assert_allclose(outputs["y"], halves.astype(np.float32) @ x, atol=2e-2)
    np.testing.assert_array_equal(outputs["last"], halves[-1])


def test_more_work_groups_than_one_axis_holds(compile):
    """The arrays are also larger than the staging buffers."""
    limit = 65535 * 128 + 1000
    compiled = compile(ir.Graph({"y": ir.input("x", [ir.Dim("n", limit)], ir.I32) + 1}))
    for length in (limit, 5):
        x = np.arange(length, dtype=np.int32)
        np.testing.assert_array_equal(compiled(x=x)["y"], x + 1)


def test_short_and_long_prompts_take_different_tiles(compile, rng):
    w = random_weight(rng, ir.F32, 2048, 8)
    x = ir.input("x", [ir.Dim("tokens", 512), 8])
    compiled = compile(ir.Graph({"y": ir.matmul(x, ir.constant(w))}))
    for count in (96, 97, 1, 512):
        x = normal(rng, count, 8)
        np.testing.assert_allclose(compiled(x=x)["y"], x @ w.values().T, atol=1e-5)


def test_a_fused_matrix_of_varying_height_is_decomposed(compile, rng):
    rows = ir.Dim("rows", 9)
    x, r, w = ir.input("x", [16]), ir.input("r", [rows]), ir.input("w", [rows, 16])
    compiled = compile(ir.Graph({"y": fused.matmul_add(x, r, w)}))
    x, r, w = normal(rng, 16), normal(rng, 5), normal(rng, 5, 16)
    np.testing.assert_allclose(compiled(x=x, r=r, w=w)["y"], r + w @ x, atol=1e-5)
    assert [remark.op for remark in compiled.placement.decomposed] == ["matmul_add"]
