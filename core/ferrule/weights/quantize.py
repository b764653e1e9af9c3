"""Writes a converted folder as a Q8_0 GGUF, a few megabytes at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.errors import ModelError
from ferrule.ir.dtypes import Q8_0, DType
from ferrule.weights.gguf_writer import type_keys, write_gguf
from ferrule.weights.pieces import SourceTensor
from ferrule.weights.precision import stays_exact
from ferrule.weights.progress import Bar, HiddenBar


def write_q8_0(
    path: Path, metadata: Mapping[str, Any], tensors: Sequence[SourceTensor], *, progress: bool
) -> None:
    entries = [(tensor.name, tensor.shape, _target_type(tensor).gguf_id) for tensor in tensors]
    total = sum(_target_type(tensor).nbytes(tensor.shape) for tensor in tensors)
    bar_class = Bar if progress else HiddenBar
    with (
        bar_class(desc="Quantizing to Q8_0", total=total, unit="B", unit_scale=True) as bar,
        np.errstate(all="ignore"),  # A block of denormals overflows its inverse scale.
    ):
        slabs = (slab for tensor in tensors for slab in _slabs(tensor))
        write_gguf(path, {**metadata, **type_keys("q8_0")}, entries, bar.counting(slabs))


def _slabs(tensor: SourceTensor) -> Iterator[memoryview]:
    """A block starts with its scale, which is finite only if Q8_0 can hold all its values."""
    dtype = _target_type(tensor)
    for slab in tensor.slabs(dtype):
        if dtype is Q8_0 and not np.isfinite(slab.view(np.float16)[:: Q8_0.block_bytes // 2]).all():
            raise ModelError(
                f"Cannot quantize tensor {tensor.name}: it holds NaN, infinity or a value too "
                "large for Q8_0, so the model is probably damaged."
            )
        yield slab.data


def _target_type(tensor: SourceTensor) -> DType:
    kept = tensor.dtype.quantized or stays_exact(tensor.name, tensor.shape)
    return tensor.dtype if kept or tensor.shape[-1] % Q8_0.block else Q8_0
