"""What encoders use, on every tier, at sizes past a vector, a register tile and a task."""

import numpy as np
import pytest

from ferrule import ir
from ferrule.conformance.draws import normal
from ferrule.ir.ops.spans import span_attention
from tests.cpu.bits import assert_same_bits


def assert_equals_the_reference(compile, *results):
    graph = ir.Graph({f"y{i}": y for i, y in enumerate(results)})
    actual = compile(graph, threads=2)()
    for name, expected in ir.evaluate(graph, {}).items():
        np.testing.assert_allclose(actual[name], expected, atol=1e-5, err_msg=name)


def drawn(*shape):
    return normal(np.random.default_rng(shape), *shape)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [((3, 2), (2, 1), (1, 2)), ((1, 37), (2, 19), (0, 20))]
)
def test_windows(compile, kernel, stride, padding):
    x, sizes = ir.constant(drawn(2, 3, 41, 35)), {"kernel": kernel, "stride": stride}
    columns = ir.im2col(x, **sizes, padding=padding)
    assert_equals_the_reference(
        compile,
        columns,
        ir.col2im(columns, **sizes, padding=padding),
        *(ir.pool(x, **sizes, mode=mode) for mode in ("mean", "max")),
        ir.interpolate(x, size=(5, 9), mode="bicubic", antialias=True),
    )


def attended(q, k, v, lengths):
    ends = np.repeat(np.cumsum(lengths), lengths)
    spans = np.arange(len(q)), ends - np.repeat(lengths, lengths), ends
    return span_attention(*map(ir.constant, (q, k, v, *spans)), scale=0.3)


def test_attention_over_spans(compile):
    heads = drawn(150, 2, 9), drawn(150, 1, 9), drawn(150, 1, 19)
    assert_equals_the_reference(compile, attended(*heads, [5, 130, 15]))


def test_a_tile_has_the_same_bits_alone_and_in_a_batch(compile):
    heads = drawn(3, 256, 1, 8)
    both, alone = attended(*heads, [128, 128]), attended(*heads[:, 128:], [128])
    results = compile(ir.Graph({"both": both, "alone": alone}), threads=2)()
    assert_same_bits(results["both"][128:], results["alone"])
