"""A `Step` with no cache. Whole sequences lie end to end, so gradients reach every key."""

from __future__ import annotations

from functools import cached_property

from ferrule import ir
from ferrule.ir import I32, Dim, Tensor
from ferrule.ir.op import Op
from ferrule.ir.ops.spans import span_attention
from ferrule.train.packing import MAX_SEQUENCES


class WholeStep:
    def __init__(self, tokens: Dim) -> None:
        self.tokens, self.positions, self.rows, runs = (
            ir.input(name, [tokens], I32) for name in ("tokens", "positions", "rows", "runs")
        )
        self.exposed: dict[int, Tensor] = {}
        slots = ir.input("slots", [Dim("sequences", min(tokens.limit, MAX_SEQUENCES))], I32)
        self._runs = runs, self.positions, slots, slots
        self._seen: dict[int, tuple[Tensor, Tensor, int]] = {}
        self._spans: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._pools: dict[str, Tensor] = {}

    @cached_property
    def coordinates(self) -> Tensor:
        return self.positions.reshape(self.positions.shape[0], 1) + ir.constant([0, 0, 0])

    def expose(self, layer: int, x: Tensor) -> None:
        self.exposed[layer] = x

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        self._seen[layer] = k, v, window
        return span_attention(q, k, v, *self._span(window), *filter(None, [sinks]), scale=scale)

    def recall(self, layer: int, q: Tensor, *, scale: float) -> Tensor:
        k, v, window = self._seen[layer]
        return span_attention(q, k, v, *self._span(window), scale=scale)

    def convolve(self, layer: int, x: Tensor, w: Tensor) -> Tensor:
        taps = w if w.dtype is ir.F32 else ir.cast(w, dtype=ir.F32)
        return self._recur(ir.causal_conv, (w.width - 1, x.width), x, taps)

    def delta_net(self, layer: int, *inputs: Tensor, eps: float) -> Tensor:
        q, _, v, *_ = inputs
        return self._recur(ir.delta_net, (*q.type.bounds[1:], v.width), *inputs, eps=eps)

    def _span(self, window: int) -> tuple[Tensor, Tensor, Tensor]:
        if window not in self._spans:
            first = self.rows - self.positions
            first = ir.maximum(first, self.rows - (window - 1)) if window else first
            self._spans[window] = self.rows, first, self.rows + 1
        return self._spans[window]

    def _recur(
        self, op: Op[...], shape: tuple[int, ...], *inputs: Tensor, **attrs: float
    ) -> Tensor:
        """The states that the op leaves are never read, so all layers share one pool."""
        name = f"{op.name}.{'x'.join(map(str, shape))}"
        pool = self._pools.get(name) or ir.state(name, [self._runs[2].type.bounds[0], *shape])
        self._pools[name], y = op.apply([pool, *self._runs, *inputs], attrs)
        return y
