"""Writes a GGUF file, whose tensors are streamed after its header.

The `gguf` package's writer wants each tensor whole, and cannot copy every value that a file may
hold: it refuses empty arrays, and guesses the types inside nested ones.
"""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
from gguf import GGUFValueType as Kind

from ferrule.ir.dtypes import BY_GGUF_ID
from ferrule.ir.weight import Weight
from ferrule.weights.replacing import replacing

Entry = tuple[str, tuple[int, ...], int]
"""A tensor's name, shape and type id."""

_SCALARS = {bool: (Kind.BOOL, "?"), int: (Kind.UINT32, "I"), float: (Kind.FLOAT32, "f")}
_ITEMS = _SCALARS | {int: (Kind.INT32, "i")}


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Sequence[Entry],
    chunks: Iterable[bytes | memoryview],
) -> int:
    """`chunks` are the tensors' bytes in turn, and none spans two. Gives the file's size."""
    start = header(metadata, tensors)
    sizes = [BY_GGUF_ID[type_id].nbytes(shape) for _, shape, type_id in tensors]
    total = len(start) + sum(size + len(_padding(size)) for size in sizes)
    with replacing(path, total) as file:
        file.write(start)
        following, left = iter(sizes), 0
        for chunk in chunks:
            if not (left := (left or next(following)) - file.write(chunk)):
                file.write(_padding(file.tell()))
    return total


def write_weights(path: Path, metadata: Mapping[str, Any], weights: Collection[Weight]) -> None:
    entries = [(weight.name, weight.shape, weight.dtype.gguf_id) for weight in weights]
    write_gguf(path, metadata, entries, (weight.data.data for weight in weights))


def type_keys(mix: str) -> dict[str, int]:
    """Those of a file that is mostly of `mix`, such as "q4_k_m"."""
    return {
        "general.file_type": int(gguf.LlamaFileType[f"MOSTLY_{mix.upper()}"]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }


def header(metadata: Mapping[str, Any], tensors: Sequence[Entry]) -> bytes:
    """A value that is `bytes` is already packed."""
    parts = [b"GGUF", struct.pack("<IQQ", gguf.GGUF_VERSION, len(tensors), len(metadata))]
    for key, value in metadata.items():
        parts += [_string(key), value if isinstance(value, bytes) else _value(value)]
    offset = 0
    for name, shape, type_id in tensors:
        place = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_id, offset)
        parts += [_string(name), place]
        offset += BY_GGUF_ID[type_id].nbytes(shape)
        offset += len(_padding(offset))
    packed = b"".join(parts)
    return packed + _padding(len(packed))


def _padding(offset: int) -> bytes:
    return bytes(-offset % gguf.GGUF_DEFAULT_ALIGNMENT)


def _value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", Kind.STRING) + _string(value)
    if not isinstance(value, list):
        kind, code = _SCALARS[type(value)]
        return struct.pack(f"<I{code}", kind, value)
    if all(isinstance(item, str) for item in value):
        start = struct.pack("<IIQ", Kind.ARRAY, Kind.STRING, len(value))
        return start + b"".join(map(_string, value))
    kind, code = _ITEMS[type(value[0])]
    return struct.pack(f"<IIQ{len(value)}{code}", Kind.ARRAY, kind, len(value), *value)


def _string(text: str) -> bytes:
    data = text.encode(errors="replace")  # JSON can spell a lone surrogate.
    return struct.pack("<Q", len(data)) + data
