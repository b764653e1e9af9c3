"""A use of each op that declares a gradient, with every input that has one varying."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ferrule import ir
from ferrule.conformance.draws import layer_stack, layer_weight
from ferrule.conformance.ops.spans import positions_in, spans
from ferrule.conformance.sketch import Sketch
from ferrule.ir import F16, F32, I32, Q4_K, Q8_0, Dim, DType, Tensor
from ferrule.ir.op import Op
from ferrule.ir.ops.experts import SCORINGS
from ferrule.ir.ops.gates import ACTIVATIONS
from ferrule.ir.ops.losses import cross_entropy
from ferrule.ir.ops.spans import span_attention

LENGTHS = 15, 7
"""Both are odd, and so have three sequences."""


class Probe(Sketch):
    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__(rng)
        self.wanted: list[Tensor] = []

    def varied(self, *shape: int | Dim, low: float = -2, high: float = 2) -> Tensor:
        """A wanted input, after an exact step that a recomputation has to take again."""
        self.wanted.append(self.drawn(lambda shape: self.rng.uniform(low, high, shape) / 2, *shape))
        return self.wanted[-1] * 2

    def rows(self, *shape: int, low: float = -2, high: float = 2) -> Tensor:
        return self.varied(self.tokens, *shape, low=low, high=high)


def _unary(op: Op[Any], p: Probe) -> Tensor:
    return op(p.rows(19, low=0.25))


def _binary(op: Op[Any], p: Probe) -> Tensor:
    """Each side is broadcast, and one along the run-time length."""
    return op(p.rows(1, 5), p.varied(4, 1, low=0.5))


def _product(dtype: DType, p: Probe) -> Tensor:
    return ir.matmul(p.rows(256), ir.constant(layer_weight(p.rng, dtype, 40, 256)))


def _experts(dtype: DType, p: Probe) -> tuple[Tensor, Tensor]:
    stack = layer_stack(p.rng, dtype, 4, 33, 256 if dtype.quantized else 21)
    return p.ints(p.tokens, 2, low=0, high=4), ir.constant(stack)


def _expert_matmul(dtype: DType, p: Probe) -> Tensor:
    ids, w = _experts(dtype, p)
    return ir.expert_matmul(p.rows(w.width), ids, w)


def _expert_sum(dtype: DType, p: Probe) -> Tensor:
    ids, w = _experts(dtype, p)
    return ir.expert_sum(p.rows(2, w.width), ids, p.rows(2), w)


def _route(scoring: str, normalize: bool, p: Probe) -> Tensor:
    inputs = [p.rows(7), *[p.floats(7, scale=0.1)] * normalize]
    attrs = {"k": 3, "scoring": scoring, "normalize": normalize, "scale": 2.5}
    return ir.route.apply(inputs, attrs)[1]


def _glu(activation: str, p: Probe) -> Tensor:
    gate, up = (p.rows(33, low=-9, high=9) for _ in range(2))
    return ir.glu(gate, up, activation=activation)


def _rope(adjacent: bool, p: Probe) -> Tensor:
    cos, sin = p.floats(p.tokens, 4), p.floats(p.tokens, 4)
    return ir.rope(p.rows(2, 13), cos, sin, adjacent=adjacent, offset=3)


def _attention(mask: str, sinks: bool, p: Probe) -> Tensor:
    inputs = p.rows(4, 9), p.rows(2, 9), p.rows(2, 5), *spans(p, mask), *[p.floats(4)] * sinks
    return span_attention(*inputs, scale=0.3)


def _runs(p: Probe) -> list[Tensor]:
    """Whole sequences, as in training."""
    runs = p.drawn(lambda shape: (positions_in(*shape) == 0).cumsum() - 1, p.tokens, dtype=I32)
    positions = p.drawn(lambda shape: positions_in(*shape), p.tokens, dtype=I32)
    return [runs, positions, p.given([0, 1, 2], I32), p.given([0, 1, 2], I32)]


def _convolution(p: Probe) -> Tensor:
    inputs = p.pool(F32, 3, 3, 11), *_runs(p), p.rows(11), p.weight(F32, 11, 4)
    return ir.causal_conv.apply(inputs, {})[1]


def _delta_net(p: Probe) -> Tensor:
    each = p.rows(3, 8), p.rows(3, 8), p.rows(3, 5), p.rows(3), p.rows(3)
    fixed = p.varied(3, low=-1, high=-0.1), p.varied(3)
    return ir.delta_net.apply([p.pool(F32, 3, 3, 8, 5), *_runs(p), *each, *fixed], {"eps": 0.1})[1]


def _loss(p: Probe) -> Tensor:
    return cross_entropy.apply([p.rows(37), p.ints(p.tokens, low=-1, high=37)], {})[1]


USES: dict[str, Callable[[Probe], Tensor]] = {
    **{op.name: partial(_unary, op) for op in (ir.exp, ir.log, ir.sqrt, ir.sin, ir.cos)},
    **{op.name: partial(_binary, op) for op in (ir.add, ir.sub, ir.mul, ir.div, ir.maximum)},
    "where": lambda p: ir.where(p.ints(p.tokens, 3, 1, low=0, high=2), p.rows(1, 5), p.varied(5)),
    "cast": lambda p: ir.cast(p.rows(5), dtype=F32),
    "reduce_sum/rows": lambda p: ir.reduce_sum(p.rows(3, 5), axis=1),
    "reduce_sum/tokens": lambda p: ir.reduce_sum(p.rows(9), axis=0),
    "reduce_max": lambda p: ir.reduce_max(p.rows(3, 5)),
    "reshape": lambda p: p.rows(3, 4).reshape(p.tokens, 2, 6),
    "transpose": lambda p: ir.transpose(p.rows(2, 3, 4), axes=(0, 2, 3, 1)),
    "narrow/middle": lambda p: ir.narrow(p.rows(7, 3), start=2, stop=4, axis=1),
    "narrow/first": lambda p: ir.narrow(p.rows(7), start=0, stop=4),
    "concat": lambda p: ir.concat(p.rows(2, 3), p.rows(1, 3), p.rows(4, 3), axis=1),
    "gather/rows": lambda p: ir.gather(p.varied(6, 2, 3), p.ints(p.tokens, 2, low=0, high=5)),
    "gather/inner": lambda p: ir.gather(p.rows(2, 6, 3), p.ints(2, 2, low=0, high=6), axis=2),
    "matmul/adapter": lambda p: ir.matmul(p.rows(2, 19), p.varied(7, 19)),
    "matmul/batched": lambda p: ir.matmul(p.rows(3, 5), p.rows(4, 5)),
    **{f"matmul/{dtype}": partial(_product, dtype) for dtype in (F16, Q8_0)},
    **{f"expert_matmul/{dtype}": partial(_expert_matmul, dtype) for dtype in (F32, Q4_K)},
    **{f"expert_sum/{dtype}": partial(_expert_sum, dtype) for dtype in (F32, Q8_0)},
    **{f"route/{name}": partial(_route, name, False) for name in SCORINGS},
    **{f"route/{name}-normalized": partial(_route, name, True) for name in SCORINGS},
    **{f"glu/{name}": partial(_glu, name) for name in ACTIVATIONS},
    "rms_norm": lambda p: ir.rms_norm(p.rows(2, 19), p.varied(19), eps=0.1),
    "hadamard": lambda p: ir.hadamard(p.rows(64), size=32),
    "rope/halves": partial(_rope, False),
    "rope/adjacent": partial(_rope, True),
    "span_attention/causal": partial(_attention, "causal", False),
    "span_attention/any-sinks": partial(_attention, "any", True),
    "causal_conv": _convolution,
    "delta_net": _delta_net,
    "cross_entropy": _loss,
}
"""Each name starts with that of its op."""
