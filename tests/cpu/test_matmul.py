"""Products, gathers and casts for every weight type."""

import mmap
from dataclasses import replace

import numpy as np
import pytest

from ferrule import ir
from ferrule.conformance.draws import normal, random_weight, whole_blocks
from ferrule.ir.dtypes import WEIGHT_TYPES
from ferrule.ir.ops import fused
from tests.cpu.bits import assert_same_bits
from tests.ir.weights import gguf_values

pytestmark = pytest.mark.parametrize("dtype", WEIGHT_TYPES, ids=str)

TOKENS = ir.Dim("tokens", 300)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def product_graph(weight):
    return ir.Graph({"y": ir.matmul(ir.input("x", (TOKENS, weight.shape[1])), ir.constant(weight))})


def rounded(x):
    """A row's two largest as they are, and each 32 of the rest as multiples of their peak / 127."""
    kept = np.zeros_like(x)
    largest = np.argsort(-np.abs(x), axis=1, kind="stable")[:, :2]
    np.put_along_axis(kept, largest, np.take_along_axis(x, largest, 1), 1)
    blocks = (x - kept).reshape(len(x), x.shape[1] // 32, 32)
    peak = np.abs(blocks).max(-1, keepdims=True)
    codes = np.rint(blocks * (np.float32(127) / np.where(peak, peak, 1)))
    return (codes * peak.astype(float) / 127).reshape(x.shape) + kept


def assert_product(actual, x, weight):
    """Allows the rounding of float32 sums, far less than one wrong code would add."""
    x = rounded(x) if weight.dtype.quantized else x.astype(float)
    w = gguf_values(weight).astype(float)
    assert actual.shape == (len(x), len(w))
    bound = 1e-6 * np.abs(x).sum(1, keepdims=True) * np.abs(w).max(1)
    np.testing.assert_array_less(np.abs(actual - x @ w.T), bound + 1e-30)


@pytest.mark.parametrize(
    ("rows", "width", "counts"),
    [
        (1, 1, (0, 1, 2, 255, 256, 257, 300)),
        (31, 127, range(1, 18)),
        (32, 256, (1, 31, 32, 33)),
        (33, 257, (1, 7)),
        (67, 769, (1, 13)),
        (131, 32, (1, 263)),
    ],
)
def test_matmul_packed_and_mapped(compile, rng, dtype, rows, width, counts):
    weight = random_weight(rng, dtype, rows, whole_blocks(dtype, width))
    packed, mapped = (compile(product_graph(weight), packed=flag) for flag in (True, False))
    for count in counts:
        x = normal(rng, count, weight.shape[1])
        y = packed(x=x)["y"]
        assert_product(y, x, weight)
        assert_same_bits(mapped(x=x)["y"], y)


def test_two_outliers_do_not_coarsen_their_block(compile, rng, dtype):
    weight, x = random_weight(rng, dtype, 8, 256), normal(rng, 3, 256)
    x[:, [3, 9]] = 1000, -500
    w = gguf_values(weight).astype(float)
    error = np.abs(compile(product_graph(weight))(x=x)["y"] - x @ w.T)
    half_step = np.abs(np.delete(x, [3, 9], 1)).max() / 254
    assert (error < half_step * np.abs(w).sum(1)).all()


def test_batched_matmul(compile, rng, dtype):
    weight, x = random_weight(rng, dtype, 3, 5, 256), normal(rng, 3, 2, 256)
    y = compile(ir.Graph({"y": ir.matmul(ir.constant(x), ir.constant(weight))}))()["y"]
    for i in range(3):
        assert_product(y[i], x[i], replace(weight, shape=(5, 256), offset=i * weight.nbytes // 3))


@pytest.mark.parametrize("fill", [0x00, 0xFF, 0x7F, 0x80])
def test_extreme_codes_and_activations_do_not_saturate(compile, rng, dtype, fill):
    weight = random_weight(rng, dtype, 3, 256, fill=fill)
    signs = [np.resize(pattern, 256) for pattern in ([1], [-1], [1, -1], [1, 1, -1, -1], [0])]
    x = np.array([*signs, signs[0] * 1e20, signs[1] * 1e-20, np.eye(256)[77]], np.float32)
    compiled = compile(product_graph(weight))
    for batch in (x, *x[:, None]):
        assert_product(compiled(x=batch)["y"], batch, weight)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_activation_reaches_its_own_row_alone(compile, rng, dtype, poison):
    compiled, x = compile(product_graph(random_weight(rng, dtype, 5, 256))), normal(rng, 3, 256)
    clean = compiled(x=x)["y"]
    x[1, 200] = poison
    y = compiled(x=x)["y"]
    assert not np.isfinite([y[1], compiled(x=x[1:2])["y"][0]]).any()
    assert_same_bits(y[::2], clean[::2])


def test_fusions_equal_their_parts_in_any_grouping_on_any_threads(compile, rng, dtype):
    other = WEIGHT_TYPES[WEIGHT_TYPES.index(dtype) - 5]
    shapes = ((dtype, 37), (other, 37), (dtype, 3))
    weights = [ir.constant(random_weight(rng, kind, rows, 512)) for kind, rows in shapes]
    x, r = ir.input("x", (TOKENS, 512)), ir.input("r", (TOKENS, 37))
    gain = ir.constant(normal(rng, 512))
    whole = [
        *fused.norm_matmul.apply((x, gain, *weights), {"eps": 1e-5}),
        fused.norm_glu(x, gain, *weights[:2], eps=1e-5),
        fused.matmul_add(x, r, weights[0]),
    ]
    normed = ir.rms_norm(x, gain, eps=1e-5)
    parts = [ir.matmul(normed, w) for w in weights]
    parts += [ir.glu(*parts[:2]), r + (product := ir.matmul(x, weights[0]))]
    # A value that is also an output cannot be fused away.
    unfused = ir.Graph({"y": ir.concat(*parts), "normed": normed, "product": product})
    xs, rs = normal(rng, 35, 512), normal(rng, 35, 37)
    expected = compile(unfused)(x=xs, r=rs)["y"]
    for threads, packed in ((1, True), (2, False), (3, True), (7, True)):
        compiled = compile(ir.Graph({"y": ir.concat(*whole)}), threads, packed)
        for rows in (slice(35), slice(3, 4), slice(30, 30 + threads)):
            assert_same_bits(compiled(x=xs[rows], r=rs[rows])["y"], expected[rows])


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (67, 259)])
def test_decoding_equals_gguf(compile, rng, dtype, packed, rows, width):
    weight = random_weight(rng, dtype, rows, whole_blocks(dtype, width))
    tied, order = ir.constant(weight), rng.permutation(rows)
    gathered = ir.gather(tied, ir.constant(order))
    cast = ir.cast(ir.constant(weight), dtype=ir.F32)
    graph = ir.Graph({"rows": gathered, "cast": cast, "product": ir.matmul(gathered, tied)})
    outputs = compile(graph, packed=packed)()
    assert_same_bits(outputs["cast"], gguf_values(weight))
    assert_same_bits(outputs["rows"], gguf_values(weight)[order])


def test_a_file_is_packed_in_slices_and_stays_readable(compile, rng, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("ferrule_cpu.device._PACK_BYTES", 1)
    weight, x = random_weight(rng, dtype, 70, 256), normal(rng, 2, 256)
    (tmp_path / "weights").write_bytes(bytes(32) + weight.data.tobytes())
    with (tmp_path / "weights").open("rb") as file:
        storage = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapped = replace(weight, storage=storage, offset=32)
    assert_product(compile(product_graph(mapped))(x=x)["y"], x, weight)
    np.testing.assert_array_equal(mapped.data, weight.data)
