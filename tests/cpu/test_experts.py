"""A product with experts has the bits of the plain products that it stands for."""

import numpy as np
import pytest

from ferrule import ir
from ferrule.conformance.draws import normal, random_weight
from ferrule.errors import InputError
from ferrule.ir.ops.gates import ACTIVATIONS
from tests.cpu.bits import assert_same_bits

TOKENS, EXPERTS, SLOTS, ROWS = ir.Dim("tokens", 300), 5, 3, 37
TYPES = pytest.mark.parametrize(
    ("dtype", "width"), [(ir.F16, 131), (ir.MXFP4, 96), (ir.Q4_K, 512)], ids=str
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def chosen(rng, count):
    """Expert 1 has more tokens than a task takes, 4 has none, and an id may repeat."""
    ids = rng.integers(0, EXPERTS - 1, (count, SLOTS), np.int32)
    ids[:, 1] = 1
    return ids


def by_each_expert(compile, stack, x):
    """[experts, rows of x, rows of an expert]."""
    flat = ir.Weight("flat", stack.dtype, (EXPERTS * ROWS, x.shape[1]), stack.data)
    graph = ir.Graph({"y": ir.matmul(ir.input("x", x.shape), ir.constant(flat))})
    return compile(graph)(x=x)["y"].reshape(len(x), EXPERTS, ROWS).transpose(1, 0, 2)


@TYPES
@pytest.mark.parametrize(("packed", "threads"), [(True, 3), (False, 1)])
def test_expert_matmul(compile, rng, dtype, width, packed, threads):
    stack = random_weight(rng, dtype, EXPERTS, ROWS, width)
    inputs = ir.input("x", (TOKENS, width)), ir.input("ids", (TOKENS, SLOTS), ir.I32)
    run = compile(ir.Graph({"y": ir.expert_matmul(*inputs, ir.constant(stack))}), threads, packed)
    x, ids = normal(rng, 270, width), chosen(rng, 270)
    expected = by_each_expert(compile, stack, x)[ids, np.arange(270)[:, None]]
    for count in (0, 1, 2, 270):
        assert_same_bits(run(x=x[:count], ids=ids[:count])["y"], expected[:count])


def summing(stack):
    x = ir.input("x", (TOKENS, SLOTS, stack.shape[-1]))
    ids, weights = ir.input("ids", (TOKENS, SLOTS), ir.I32), ir.input("weights", (TOKENS, SLOTS))
    return ir.Graph({"y": ir.expert_sum(x, ids, weights, ir.constant(stack))})


@TYPES
def test_expert_sum_has_the_same_bits_in_any_batch(compile, rng, dtype, width):
    stack = random_weight(rng, dtype, EXPERTS, ROWS, width)
    x, ids, weights = normal(rng, 260, SLOTS, width), chosen(rng, 260), normal(rng, 260, SLOTS)
    y = compile(summing(stack), threads=3)(x=x, ids=ids, weights=weights)["y"]
    products = by_each_expert(compile, stack, x.reshape(-1, width))
    terms = products[ids.ravel(), np.arange(ids.size)].reshape(260, SLOTS, ROWS).astype(float)
    terms *= weights[..., None]
    np.testing.assert_array_less(np.abs(y - terms.sum(1)), 3e-7 * np.abs(terms).sum(1) + 1e-30)
    alone = compile(summing(stack), packed=False)
    for at in (slice(0, 1), slice(259, 260), slice(5, 9)):
        assert_same_bits(alone(x=x[at], ids=ids[at], weights=weights[at])["y"], y[at])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_expert_glu_has_the_bits_of_its_parts(compile, rng, activation):
    inputs = ir.input("x", (TOKENS, 64)), ir.input("ids", (TOKENS, SLOTS), ir.I32)
    gate, up = (
        ir.expert_matmul(*inputs, ir.constant(random_weight(rng, dtype, EXPERTS, ROWS, 64)))
        for dtype in (ir.Q8_0, ir.F16)
    )
    y = ir.glu(gate, up, activation=activation)
    fused, apart = compile(ir.Graph({"y": y})), compile(ir.Graph({"y": y, "gate": gate}))
    given = {"x": normal(rng, 9, 64), "ids": chosen(rng, 9)}
    assert_same_bits(fused(**given)["y"], apart(**given)["y"])
    assert [sum(run.placement.ops.values()) for run in (fused, apart)] == [1, 3]


@pytest.mark.parametrize("expert", [-1, EXPERTS])
def test_an_id_out_of_range_is_an_error(compile, rng, expert):
    run = compile(summing(random_weight(rng, ir.Q8_0, EXPERTS, ROWS, 32)))
    with pytest.raises(InputError, match=f"expert {expert} is outside 0 to 4"):
        run(x=normal(rng, 1, SLOTS, 32), ids=[[0, 1, expert]], weights=normal(rng, 1, SLOTS))


def test_a_packed_stack_can_still_be_gathered_from(compile, rng):
    stack = random_weight(rng, ir.Q4_0, EXPERTS, ROWS, 64)
    w, ids = ir.constant(stack), ir.input("ids", (1, 2), ir.I32)
    graph = ir.Graph(
        {"y": ir.expert_matmul(ir.input("x", (1, 64)), ids, w), "w": ir.gather(w, ids)}
    )
    found = compile(graph)(x=normal(rng, 1, 64), ids=[[4, 1]])["w"]
    np.testing.assert_array_equal(found[0], stack.values()[[4, 1]])


def test_routing_takes_the_earlier_of_equals_and_a_nan_last(compile):
    ids, _ = ir.route.apply([ir.input("logits", (1, 6))], {"k": 6, "scoring": "sigmoid"})
    logits = [[np.nan, -0.0, 0.0, -np.inf, 3.0, 3.0]]
    assert compile(ir.Graph({"ids": ids}))(logits=logits)["ids"].tolist() == [[4, 5, 1, 2, 3, 0]]
