"""Every gradient rule, as declared and on primitives, against torch's autograd in float64."""

import numpy as np
import pytest
import torch

from ferrule import ir
from ferrule.compiler.differentiate import gradients
from ferrule.conformance.case import seeded
from ferrule.conformance.differentiable import LENGTHS, USES, Probe
from ferrule.ir.tensor import OPS
from tests.ir import torch_ops
from tests.ir.test_ops import on_primitives


def assert_equals_autograd(probe, y, kept=None):
    squares, dy = y * y, probe.floats(*y.shape)
    found = dict(gradients({squares: dy}, probe.wanted, kept))
    trial = probe.trial(squares, *(found[x] for x in probe.wanted), lengths=LENGTHS)
    for graph, inputs in trial.steps:
        values = torch_ops.run(ir.Graph({"y": squares, "dy": dy}), inputs)
        wanted = [values[x] for x in probe.wanted]
        expected = torch.autograd.grad(values[squares], wanted, values[dy])
        for form in (graph, on_primitives(graph)):
            _, *actual = ir.evaluate(form, inputs, {}).values()
            for ours, theirs in zip(actual, expected, strict=True):
                assert theirs.any() and ours.shape == theirs.shape
                np.testing.assert_allclose(ours, theirs, atol=1e-5 * float(theirs.abs().max()))


@pytest.mark.parametrize("kept", [None, ()], ids=["kept", "recomputed"])
@pytest.mark.parametrize("name", USES)
def test_a_rule_equals_autograd(name, kept):
    probe = Probe(seeded(name))
    assert_equals_autograd(probe, USES[name](probe), kept)


@pytest.mark.parametrize("name", ["rms_norm", "glu/clamped"])
def test_a_composite_needs_no_form_in_torch(name, monkeypatch):
    monkeypatch.delitem(torch_ops.OPS, name.split("/")[0])
    probe = Probe(seeded(name))
    assert_equals_autograd(probe, USES[name](probe))


def test_every_op_with_a_gradient_has_a_use():
    """The conformance suite has cases for each use."""
    used = {name: USES[name](Probe(seeded(name))).origin.op.name for name in USES}
    assert all(name.split("/")[0] == op for name, op in used.items())
    assert set(used.values()) == {name for name, op in OPS.items() if op.backward}


def test_equal_largest_values_share_the_gradient():
    probe = Probe(seeded("ties"))
    x = probe.rows(4)
    assert_equals_autograd(probe, ir.reduce_max(ir.concat(x, x * 1)))


def test_a_router_whose_scores_sum_to_less_than_the_least_divisor():
    probe = Probe(seeded("faint"))
    logits = probe.rows(5, low=-15, high=-12)
    assert_equals_autograd(probe, ir.route.apply([logits], {"k": 2, "scoring": "sigmoid"})[1])


@pytest.mark.parametrize("activation", ["silu", "gelu", "sigmoid", "normal", "clamped"])
def test_a_gate_far_from_zero_has_a_finite_gradient(activation):
    probe = Probe(seeded(activation))
    gate = probe.rows(64, low=-200, high=200)
    assert_equals_autograd(probe, ir.glu(gate, probe.rows(64), activation=activation))
