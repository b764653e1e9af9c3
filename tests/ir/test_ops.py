"""References against NumPy and torch, and decompositions against both."""

import gguf
import numpy as np
import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from ferrule import ir
from ferrule.compiler.decompose import decode_weight, decompose
from ferrule.conformance.draws import normal
from ferrule.conformance.recurrences import Convolution, DeltaNet, Run
from ferrule.ir.tensor import OPS
from tests.ir.cases import CASES, LENGTHS, make_case
from tests.ir.paged_batch import BATCHES


def on_primitives(graph):
    graph = decompose(graph, lambda n: n.op.decompose and "no", decode_weight, lambda *_: None)
    assert not any(node.op.decompose for node in graph.nodes)
    return graph


def test_every_op_has_a_case():
    assert {node.op.name for name in CASES for node in make_case(name, 1).graph.nodes} == set(OPS)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("name", CASES)
def test_reference_and_decomposition(name, length):
    case = make_case(name, length)
    case.check(ir.evaluate(case.graph, case.inputs))
    case.check(ir.evaluate(on_primitives(case.graph), case.inputs))


def as_stored(values, dtype):
    kind = gguf.GGMLQuantizationType(dtype.gguf_id)
    return torch.tensor(gguf.dequantize(gguf.quantize(values, kind), kind)).double().transpose(0, 1)


@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
def test_attention_equals_torch(batch):
    inputs = batch.inputs()
    expected = []
    for sequence, (length, queries) in enumerate(batch.spans):
        slots = batch.slots(inputs["table"][sequence], length)
        behind = torch.arange(length - queries, length)[:, None] - torch.arange(length)
        mask = ((behind >= 0) | (not batch.causal)) & (behind < (batch.window or length))
        mixed = torch.nn.functional.scaled_dot_product_attention(
            as_stored(inputs["q"][inputs["sequences"] == sequence], ir.F32),
            as_stored(inputs["k"][slots], batch.key_type),
            as_stored(inputs["v"][slots], batch.value_type),
            attn_mask=mask,
            enable_gqa=True,
        )
        expected.extend(mixed.transpose(0, 1).numpy())
    graph = batch.graph(inputs)
    for form in (graph, on_primitives(graph)):
        np.testing.assert_allclose(ir.evaluate(form, inputs)["out"], expected, atol=5e-6)


def test_a_token_that_sees_no_key_gives_zeros():
    inputs = BATCHES["window5"].inputs()
    inputs["ends"][:2] = 0, 100
    graph = BATCHES["window5"].graph(inputs)
    for form in (graph, on_primitives(graph)):
        out = ir.evaluate(form, inputs)["out"]
        assert not out[:2].any() and out[2:].all()


@pytest.mark.parametrize("adjacent", [False, True])
def test_rope_equals_torch(adjacent):
    rng = np.random.default_rng(0)
    x, angles = torch.tensor(normal(rng, 5, 3, 8)), torch.tensor(normal(rng, 5, 1, 4))
    if adjacent:
        turned = torch.view_as_complex(x.reshape(5, 3, 4, 2)) * torch.exp(1j * angles)
        expected = torch.view_as_real(turned).flatten(2)
    else:
        both = angles.repeat(1, 1, 2)
        expected = x * both.cos() + torch.cat((-x[..., 4:], x[..., :4]), -1) * both.sin()
    at = ir.constant(angles[:, 0].numpy())
    out = ir.rope(ir.constant(x.numpy()), ir.cos(at), ir.sin(at), adjacent=adjacent)
    np.testing.assert_allclose(ir.evaluate(ir.Graph({"y": out}), {})["y"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("silu", torch.nn.SiLU()),
        ("gelu", torch.nn.GELU("tanh")),
        ("sigmoid", lambda x: x * x.sigmoid()),
        ("normal", torch.nn.GELU()),
    ],
)
def test_an_activation_equals_torch(activation, function):
    x = torch.linspace(-12, 12, 481)
    up = x if activation in ("sigmoid", "normal") else torch.ones_like(x)
    y = ir.glu(ir.constant(x.numpy()), ir.constant(up.numpy()), activation=activation)
    graph = ir.Graph({"y": y})
    for form in (graph, on_primitives(graph)):
        np.testing.assert_allclose(ir.evaluate(form, {})["y"], function(x.double()), atol=3e-6)


def in_two_steps(op, graph, tokens):
    """For the reference and the decomposition, the results and the last state of a sequence."""
    for form in (graph, on_primitives(graph)):
        states, results = {"pool": op.pool(np.random.default_rng(0), 2) * np.nan}, []
        for run in (Run(67, 0, 0, 0), Run(3, 67, 0, 1)):
            batch = Run.inputs([run])
            batch |= {name: x[batch["positions"]] for name, x in tokens.items()}
            results.append(ir.evaluate(form, batch, states)["y"])
        yield np.concatenate(results), states["pool"][1]


def test_the_convolution_equals_torch():
    op, rng = Convolution(5, 4), np.random.default_rng(0)
    graph, x = op.graph(rng, 70), normal(rng, 70, 5)
    w = torch.tensor(graph.constants[0].origin.values())
    mixed = torch.conv1d(torch.tensor(x.T), w[:, None], padding=3, groups=5)[:, :70]
    for y, state in in_two_steps(op, graph, {"x": x}):
        np.testing.assert_allclose(y, torch.nn.functional.silu(mixed).T, atol=2e-6)
        np.testing.assert_array_equal(state, x[-3:])


def test_the_delta_net_equals_the_chunked_one_of_transformers():
    op, rng = DeltaNet(3, 8, 5), np.random.default_rng(0)
    graph, tokens = op.graph(rng, 70), op.tokens(rng, 70)
    q, k, v, alpha, beta = (torch.tensor(x[None]).float() for x in tokens.values())
    rate, bias = (torch.tensor(x.origin.values()) for x in graph.constants)
    gates = {"g": rate * torch.nn.functional.softplus(alpha + bias), "beta": beta.sigmoid()}
    (expected,), (last,) = torch_chunk_gated_delta_rule(
        q, k, v, **gates, output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    for y, state in in_two_steps(op, graph, tokens):
        np.testing.assert_allclose(y, expected, atol=1e-5)
        np.testing.assert_allclose(state, last, atol=1e-5)
