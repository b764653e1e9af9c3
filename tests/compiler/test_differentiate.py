"""The pass itself. The ops' rules are checked in tests/ir/test_gradients.py."""

import numpy as np
import pytest

from ferrule import GraphError, ir
from ferrule.compiler.differentiate import gradients
from ferrule.compiler.memory import plan_memory
from ferrule.conformance.draws import normal
from tests.compiler.test_passes import A, X, ops, text

DY = ir.input("dy", X.shape)
GIVEN = {"x": np.float32([[1, 2], [3, -1]]), "dy": np.float32([[1, 0.5], [2, -3]])}


def of_x(y, kept=None):
    return ir.Graph({"y": y, "dx": dict(gradients({y: DY}, [X], kept))[X]})


def test_text():
    y = ir.exp(ir.matmul(ir.sin(X), A))
    forward = ["%0 = sin(%x)", "%1 = matmul(%0, @a)", "%2 = exp(%1)"]
    assert text(ir.Graph({"y": y})) == [*forward, "output y = %2"]
    assert text(of_x(y)) == [
        *forward,
        "%3 = mul(%dy, %2)",
        "%4 = matmul_transposed(%3, @a)",
        "%5 = cos(%x)",
        "%6 = mul(%4, %5)",
        "output y = %2",
        "output dx = %6",
    ]


def test_recomputation_starts_from_what_is_kept():
    y = ir.exp(ir.matmul(turned := ir.sin(X), A))
    assert text(of_x(y, [turned]))[3:7] == [
        "%3 = matmul(%0, @a)",
        "%4 = exp(%3)",
        "%5 = mul(%dy, %4)",
        "%6 = matmul_transposed(%5, @a)",
    ]
    assert ops(of_x(y, [turned]))["sin"] == 1 and ops(of_x(y, ()))["sin"] == 2


@pytest.mark.parametrize("kept", [None, ()])
def test_the_uses_of_a_value_add_up(kept):
    shared, x = ir.sin(X), GIVEN["x"]
    dx = ir.evaluate(of_x(shared * shared + shared + X, kept), GIVEN)["dx"]
    np.testing.assert_allclose(dx, GIVEN["dy"] * ((2 * np.sin(x) + 1) * np.cos(x) + 1), atol=1e-6)


def test_several_seeds_add_up_even_if_one_result_feeds_another():
    doubled = X * 2
    found = dict(gradients({doubled: DY, doubled * 3: DY}, [X, doubled]))
    results = ir.evaluate(ir.Graph({"x": found[X], "doubled": found[doubled]}), {"dy": GIVEN["dy"]})
    np.testing.assert_array_equal(results["x"], 8 * GIVEN["dy"])
    np.testing.assert_array_equal(results["doubled"], 4 * GIVEN["dy"])


def test_what_the_seeds_do_not_depend_on_gets_no_gradient():
    other = ir.input("other", X.shape)
    assert [x for x, _ in gradients({ir.sin(X): DY}, [other, X])] == [X]
    assert not [*gradients({ir.cast(ir.less(X, other), dtype=ir.F32): DY}, [X])]


def test_an_op_with_no_gradient_is_named():
    (y,) = ir.loop(lambda index, x: [ir.sin(x)], ir.constant(2), X, limit=2)
    with pytest.raises(GraphError, match=r"scan.*has no gradient"):
        of_x(y)
    other = ir.input("other", X.shape)
    assert dict(gradients({y * other: DY}, [other])).keys() == {other}


def test_an_input_with_no_formula_is_named():
    heads = ir.input("heads", (X.shape[0], 1, 4))
    y = ir.rope(heads, X, X, adjacent=True)
    with pytest.raises(GraphError, match=r"rope.*has no gradient for its input"):
        dict(gradients({y: heads}, [X]))


def test_recomputation_lowers_the_arena_and_changes_no_bit():
    rng, tokens = np.random.default_rng(0), ir.Dim("tokens", 64)
    x, dy = (ir.input(name, (tokens, 16)) for name in ("x", "dy"))
    states = [x]
    for _ in range(12):
        gate, up, down = (ir.constant(normal(rng, *s) / 8) for s in ((64, 16), (64, 16), (16, 64)))
        h = states[-1]
        states.append(h + ir.matmul(ir.glu(ir.matmul(h, gate), ir.matmul(h, up)), down))
    whole, lean = (
        ir.Graph({"y": states[-1], "dx": dict(gradients({states[-1]: dy}, [x], kept))[x]})
        for kept in (None, states)
    )
    assert plan_memory(lean).arena_bytes < plan_memory(whole).arena_bytes / 2
    given = {"x": normal(rng, 9, 16), "dy": normal(rng, 9, 16)}
    np.testing.assert_array_equal(ir.evaluate(lean, given)["dx"], ir.evaluate(whole, given)["dx"])
