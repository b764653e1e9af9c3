"""Adds adapters into a model's matrices, a few megabytes at a time as they are written."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ferrule.convert.sources import Source
from ferrule.errors import ModelError
from ferrule.ir.dtypes import F32, Array, DType
from ferrule.weights import Checkpoint
from ferrule.weights.adapter import HEAD, TABLE, Pair
from ferrule.weights.pieces import Piece, SourceTensor
from ferrule.weights.source import open_adapter

_Term = tuple[Array, Array]
"""a as [matrices, rank, columns], and b, which is scaled, as [matrices, rows, rank]."""


@dataclass(frozen=True, kw_only=True)
class _Merged(Piece):
    """Rows from `first` on, counted through all the matrices of a stack."""

    base: Piece
    first: int
    terms: Sequence[_Term]

    @property
    def size(self) -> int:
        return self.base.size

    def split(self, width: int) -> Iterator[Piece]:
        yield self

    def data(self, dtype: DType) -> Array:
        base, (_, height, _), width = self.base, self.terms[0][1].shape, self.terms[0][0].shape[-1]
        rows = np.array(base.dtype.decode(base.data(base.dtype), [base.size])).reshape(-1, width)
        first, stop = self.first, self.first + len(rows)
        for matrix in range(first // height, -(-stop // height)):
            top = matrix * height
            start, end = max(first, top), min(stop, top + height)
            for a, b in self.terms:
                rows[start - first : end - first] += b[matrix, start - top : end - top] @ a[matrix]
        return dtype.encode(rows)

    def evict(self) -> None:
        self.base.evict()


def merged(source: Source, adapters: Sequence[tuple[str, float]]) -> Source:
    """It then gives the logits that `source` does with these adapters, up to rounding."""
    tensors = {tensor.name: tensor for tensor in source.tensors}
    weights = {name: tensor.weight() for name, tensor in tensors.items()}
    base = Checkpoint(Path(source.name), source.metadata, weights)
    opened = [(open_adapter(path, base), scale) for path, scale in adapters]
    terms: dict[str, list[_Term]] = {}
    for adapter, scale in opened:
        for name, pair in adapter.pairs.items() if scale else ():
            terms.setdefault(name, []).append(_term(name, pair, scale, base))
    warnings = list(source.warnings)
    causal = source.metadata.get(
        f"{source.metadata['general.architecture']}.attention.causal", True
    )
    if causal and HEAD not in tensors and terms.keys() & {TABLE, HEAD}:
        tensors[HEAD] = replace(tensors[TABLE], name=HEAD)
        warnings.append(
            f"The head and the embeddings now differ, so the output has its own {HEAD}."
        )
    return replace(
        source,
        tensors=tuple(_with(x, terms[name]) if name in terms else x for name, x in tensors.items()),
        files=(*source.files, *(adapter.path for adapter, _ in opened)),
        warnings=tuple(warnings),
    )


def _term(name: str, pair: Pair, scale: float, base: Checkpoint) -> _Term:
    a, b = pair.a.values(), pair.b.values() * np.float32(scale * pair.scale)
    if name == TABLE:
        a, b = b.T, a
    a, b = a.reshape(-1, *a.shape[-2:]), b.reshape(-1, *b.shape[-2:])
    # The matrix's own scale will multiply the sum, and must not act on the adapter.
    own = base.tensors.get(name.removesuffix("weight") + "scale")
    if own is None or own.shape != (len(b),):
        return a, b
    if not (factors := own.values()).all():
        raise ModelError(f"{base.path}: {own.name} has a 0, so nothing can be merged into {name}.")
    return a, b / factors.reshape(-1, 1, 1)


def _with(tensor: SourceTensor, terms: Sequence[_Term]) -> SourceTensor:
    pieces, first = [], 0
    for part in tensor.parts():
        pieces.append(_Merged(F32, (), (), base=part, first=first, terms=terms))
        first += part.size // tensor.shape[-1]
    return SourceTensor(tensor.name, F32, tensor.shape, tuple(pieces))
