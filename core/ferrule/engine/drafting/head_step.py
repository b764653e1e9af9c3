"""The step that a head is traced over."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ferrule import ir
from ferrule.engine.cache import CacheLayout
from ferrule.engine.graphs import MAX_ACTIVE
from ferrule.engine.paged import Chunk
from ferrule.engine.step import PagedStep
from ferrule.ir import I32, Array, Dim, Tensor


class HeadStep(PagedStep):
    def __init__(self, tokens: int, layout: CacheLayout) -> None:
        super().__init__(Dim("tokens", tokens), Dim("sequences", min(tokens, MAX_ACTIVE)), layout)
        self._shift = self.given("before", dtype=I32), self.given("has_before", dtype=I32)

    def given(self, name: str, *shape: int, dtype: ir.DType = ir.F32) -> Tensor:
        """An input with a row for each token."""
        return ir.input(name, [*self.tokens.shape, *shape], dtype)

    def store(self, layer: int, k: Tensor, v: Tensor, window: int) -> None:
        self._write(f"keys.{layer}", k, window)
        self._write(f"values.{layer}", v, window)

    def previous(self, x: Tensor) -> Tensor:
        before, has_before = self._shift
        return ir.where(has_before.reshape(x.shape[0], 1), ir.gather(x, before), ir.constant(0.0))


def neighbours(chunks: Sequence[Chunk]) -> dict[str, Array]:
    """What `HeadStep.previous` reads."""
    inside = np.array([at > 0 for chunk in chunks for at in range(chunk.count)], np.int32)
    return {"before": np.arange(len(inside), dtype=np.int32) - inside, "has_before": inside}
