"""Runs a graph's forward ops in torch, in float64, for autograd to differentiate."""

import numpy as np
import torch
from torch.nn import functional

from ferrule import ir
from ferrule.ir.op import several


def glu(gate, up, activation):
    if activation == "clamped":
        gate = gate.clamp(max=7)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)
    functions = {
        "silu": functional.silu,
        "gelu": torch.nn.GELU("tanh"),
        "sigmoid": torch.sigmoid,
        "normal": torch.special.ndtr,
    }
    return functions[activation](gate) * up


def hadamard(x, size):
    signs = [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    return (x.reshape(-1, size) @ torch.tensor(signs).double()).reshape(x.shape) * size**-0.5


def rope(x, cos, sin, adjacent, offset):
    pairs, y = cos.shape[1], x.clone()
    for pair in range(pairs):
        i = offset + (2 * pair if adjacent else pair)
        j, c, s = i + (1 if adjacent else pairs), cos[:, pair, None], sin[:, pair, None]
        y[..., i], y[..., j] = x[..., i] * c - x[..., j] * s, x[..., i] * s + x[..., j] * c
    return y


def route(logits, *bias, k, scoring, normalize, scale):
    scores = logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()
    ids = (scores + sum(bias)).topk(k).indices
    weights = scores.gather(1, ids)
    return ids, scale * weights / (weights.sum(1, True).clamp(min=2.0**-14) if normalize else 1)


def span_attention(q, k, v, rows, firsts, ends, *sinks, scale):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    seen = (firsts[:, None] <= rows) & (rows < ends[:, None])
    weights = (torch.einsum("thd,khd->htk", q, k) * scale).exp() * seen
    total = weights.sum(-1, True) + sum(x.exp()[:, None, None] for x in sinks)
    return torch.einsum("htk,khd->thd", weights / total.clamp(min=1e-100), v)


def causal_conv(pool, runs, positions, sources, targets, x, w):
    def convolved(x):
        mixed = torch.conv1d(x.T, w[:, None], padding=w.shape[1] - 1, groups=len(w))
        return functional.silu(mixed[:, : len(x)].T)

    return pool, torch.cat([convolved(x[runs == run]) for run in runs.unique()])


def delta_rule(positions, q, k, v, decay, strength):
    rows, state = [], None
    for t, position in enumerate(positions):
        state = (
            state * decay[t, :, None, None] if position else 0 * k[t, :, :, None] * v[t, :, None]
        )
        missed = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
        state = state + torch.einsum("hk,h,hv->hkv", k[t], strength[t], missed)
        rows.append(torch.einsum("hk,hkv->hv", q[t], state))
    return torch.stack(rows)


def delta_net(pool, runs, positions, sources, targets, q, k, v, alpha, beta, rate, bias, eps):
    q, k = (x / (x.square().sum(-1, True) + eps).sqrt() for x in (q, k))
    decay = (rate * functional.softplus(alpha + bias)).exp()
    return pool, delta_rule(positions, q * q.shape[-1] ** -0.5, k, v, decay, beta.sigmoid())


def cross_entropy(logits, targets):
    losses = functional.cross_entropy(logits, targets.clamp(min=0), reduction="none")
    return None, torch.where(targets < 0, logits.logsumexp(1), losses)


def gather(table, indices, axis):
    return table[(slice(None),) * (axis % table.ndim) + (indices,)]


def reshape(x, shape):
    return x.reshape([len(x) if isinstance(size, ir.Dim) else size for size in shape])


ALIKE = "exp", "log", "sqrt", "sin", "cos", "add", "sub", "mul", "div", "maximum"
OPS = {
    **{name: getattr(torch, name) for name in ALIKE},
    **{f.__name__: f for f in (glu, hadamard, rope, route, span_attention, causal_conv)},
    **{f.__name__: f for f in (delta_net, cross_entropy, gather, reshape)},
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    "less": lambda a, b: (a < b).long(),
    "cast": lambda x, dtype: x.long() if dtype is ir.I32 else x.double(),
    "reduce_sum": lambda x, axis: x.sum(axis, True),
    "reduce_max": lambda x, axis: x.amax(axis, True),
    "transpose": lambda x, axes: x.permute(axes),
    "narrow": lambda x, start, stop, axis: x.narrow(axis, start, stop - start),
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "matmul": lambda x, w: x @ w.mT,
    "rms_norm": lambda x, gain, eps: functional.rms_norm(x, gain.shape, gain, eps),
    "expert_matmul": lambda x, ids, w: torch.einsum("tc,tsrc->tsr", x, w[ids]),
    "expert_sum": lambda x, ids, weights, w: torch.einsum("tsc,ts,tsrc->tr", x, weights, w[ids]),
}


def wide(array):
    array = np.asarray(array)
    if array.dtype.kind == "i":
        return torch.tensor(array).long()
    return torch.tensor(array, dtype=torch.float64, requires_grad=True)


def run(graph, inputs):
    """Every tensor's value."""
    values = {x: wide(inputs[name]) for name, x in graph.inputs.items()}
    _extend(values, graph.nodes)
    return values


def _extend(values, nodes):
    """A composite that is not in `OPS` runs as its decomposition, which cases.py checks."""
    for node in nodes:
        for x in node.inputs:
            if isinstance(x.origin, ir.Weight) and x not in values:
                values[x] = wide(x.origin.values())
        if node.op.name in OPS:
            results = several(OPS[node.op.name](*map(values.get, node.inputs), **node.attrs))
        else:
            parts = several(node.op.decompose(*node.inputs, **node.attrs))
            _extend(values, [new for new in ir.Graph({}, parts).nodes if new.serial > node.serial])
            results = map(values.get, parts)
        values.update(zip(node.outputs, results, strict=True))
