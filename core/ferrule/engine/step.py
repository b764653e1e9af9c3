"""A `Step` over the cache's pools, with all that varies from run to run as input."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from ferrule import ir
from ferrule.engine.cache import PAGE_SIZE, PAGES, STATES, CacheLayout, suffix
from ferrule.errors import InputError
from ferrule.ir import I32, Dim, Tensor


class _Paging(NamedTuple):
    pages: Dim
    slots: Tensor
    table: Tensor


class PagedStep:
    def __init__(self, tokens: Dim, sequences: Dim, layout: CacheLayout, runs: int = 0) -> None:
        """`runs` is the most that its sequences are cut into, if that is more than one each."""
        self.tokens, self.positions, self._sequences, self._ends = (
            ir.input(name, [tokens], I32) for name in ("tokens", "positions", "sequences", "ends")
        )
        self.updates: list[Tensor] = []
        self.exposed: dict[int, Tensor] = {}
        self._count = sequences
        self._most_runs = max(runs, sequences.limit)
        self._states = replace(STATES, name=layout.space + STATES.name)
        self._layout = layout
        self._pagings: dict[int, _Paging] = {}
        self._caches: dict[int, tuple[Tensor, Tensor, int]] = {}
        self._convolutions: Counter[int] = Counter()

    @cached_property
    def coordinates(self) -> Tensor:
        if self._layout.pictures:
            return ir.input("coordinates", [*self.tokens.shape, 3], I32)
        return self.positions.reshape(self.positions.shape[0], 1) + ir.constant([0, 0, 0])

    def with_pictures(self, x: Tensor) -> Tensor:
        """The tokens' embeddings, with a picture's rows where it has some."""
        tokens = self.tokens.shape[0]
        pictured, picked = (ir.input(name, [tokens], I32) for name in ("pictured", "picked"))
        rows = ir.input("pictures", [Dim("picture_rows", x.type.bounds[0]), x.width])
        return ir.where(pictured.reshape(tokens, 1), ir.gather(rows, picked), x)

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
        keys = self._write(f"keys.{layer}", k, window)
        self._caches[layer] = keys, self._write(f"values.{layer}", v, window), window
        return self._read(layer, q, scale, sinks)

    def recall(self, layer: int, q: Tensor, *, scale: float) -> Tensor:
        return self._read(layer, q, scale, None)

    def convolve(self, layer: int, x: Tensor, w: Tensor) -> Tensor:
        self._convolutions[layer] += 1
        name = f"{self._layout.space}convolution.{layer}.{self._convolutions[layer]}"
        pool = ir.state(name, [self._states, w.width - 1, x.width])
        taps = w if w.dtype is ir.F32 else ir.cast(w, dtype=ir.F32)
        pool, y = ir.causal_conv.apply([pool, *self._runs, x, taps], {})
        self.updates.append(pool)
        return y

    def delta_net(self, layer: int, *inputs: Tensor, eps: float) -> Tensor:
        q, _, v, *_ = inputs
        name = f"{self._layout.space}delta.{layer}"
        pool = ir.state(name, [self._states, *q.shape[1:], v.width])
        pool, y = ir.delta_net.apply([pool, *self._runs, *inputs], {"eps": eps})
        self.updates.append(pool)
        return y

    @cached_property
    def _runs(self) -> tuple[Tensor, ...]:
        count = Dim("runs", self._most_runs)
        sources, targets = (ir.input(name, [count], I32) for name in ("sources", "targets"))
        return ir.input("runs", self.tokens.shape, I32), self.positions, sources, targets

    @cached_property
    def _window_ends(self) -> Tensor:
        """Only layers with a window let a picture's rows see each other both ways."""
        pictures = self._layout.pictures
        return ir.input("window_ends", self.tokens.shape, I32) if pictures else self._ends

    def _paging(self, window: int) -> _Paging:
        if window not in self._pagings:
            end, width = suffix(window), self._layout.pages_per_sequence
            self._pagings[window] = _Paging(
                replace(PAGES, name=self._layout.space + PAGES.name + end),
                ir.input(f"slots{end}", self.tokens.shape, I32),
                ir.input(f"page_table{end}", [self._count, width], I32),
            )
        return self._pagings[window]

    def _write(self, name: str, x: Tensor, window: int) -> Tensor:
        dtype, paging = self._layout.dtype, self._paging(window)
        if x.width % dtype.block:
            raise InputError(
                f"A {dtype} cache needs a head size that is a multiple of "
                f"{dtype.block}, and this model's is {x.width}. Use kv_type='f16'."
            )
        name = self._layout.space + name
        pool = ir.state(name, [paging.pages, x.shape[1], PAGE_SIZE, x.width], dtype)
        self.updates.append(ir.cache_write(pool, self._turned(x), paging.slots))
        return self.updates[-1]

    def _read(self, layer: int, q: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
        keys, values, window = self._caches[layer]
        ends = self._window_ends if window else self._ends
        batch = self._sequences, self.positions, ends, self._paging(window).table
        inputs = self._turned(q), *batch, keys, values
        if sinks is None:
            return self._turned(ir.attention(*inputs, scale=scale, window=window))
        return self._turned(ir.sink_attention(*inputs, sinks, scale=scale, window=window))

    def _turned(self, heads: Tensor) -> Tensor:
        """A few channels dwarf the rest, and would set the scale of a quantized block. The turn
        spreads them. Queries turn as keys do, and the mix of the values turns back."""
        if not self._layout.dtype.quantized:
            return heads
        return ir.hadamard(heads, size=heads.width & -heads.width)
