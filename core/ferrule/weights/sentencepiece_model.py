"""Reads a unigram `tokenizer.model`, which is a protocol buffer, as GGUF's keys.

The `sentencepiece` package tells neither a piece's type in full nor the normalizer's settings
unless `protobuf` parses the file for it, and the two would be native dependencies for one file.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ferrule.errors import ModelError
from ferrule.weights.mapping import FETCH_AGAIN, map_file

_MAX_BYTES = 16 << 20
_FIXED_SIZES = {1: 8, 5: 4}
"""By wire type. Type 0 is a number of 7 bits a byte, and type 2 starts with its size."""


def read_unigram(path: Path) -> dict[str, Any]:
    """The keys under `tokenizer.ggml.`. The numbers are those of sentencepiece_model.proto."""
    with map_file(path) as mapped:
        if len(mapped) > _MAX_BYTES:
            raise ModelError(f"{path} is over {_MAX_BYTES:,} bytes, and so is no vocabulary.")
        data = mapped[:]
    try:
        fields = list(_fields(data))
        pieces = [dict(_fields(value)) for number, value in fields if number == 1]
        trainer, normalizer = (dict(_fields(dict(fields)[number])) for number in (2, 3))
        keys = {
            "model": "t5",
            "tokens": [piece[1].decode() for piece in pieces],
            "scores": [struct.unpack("<f", piece.get(2, bytes(4)))[0] for piece in pieces],
            "token_type": [piece.get(3, 1) for piece in pieces],
            "add_space_prefix": bool(normalizer.get(3, True)),
            "remove_extra_whitespaces": bool(normalizer.get(4, True)),
        }
        if normalizer.get(2):
            keys["precompiled_charsmap"] = list(normalizer[2])
    except (LookupError, ValueError, TypeError, AttributeError, struct.error):
        raise ModelError(f"{path} is cut short or damaged. {FETCH_AGAIN}") from None
    if trainer.get(3, 1) != 1:
        raise ModelError(f"{path} is no unigram model. Use the one that came with the weights.")
    return keys


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    at = 0
    while at < len(data):
        tag, at = _number(data, at)
        number, wire = divmod(tag, 8)
        size, at = _number(data, at) if wire in (0, 2) else (_FIXED_SIZES[wire], at)
        if not wire:
            yield number, size
        elif (at := at + size) > len(data):
            raise IndexError
        else:
            yield number, data[at - size : at]


def _number(data: bytes, start: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        value |= (data[start + place] & 0x7F) << 7 * place
        if data[start + place] < 0x80:
            return value, start + place + 1
    raise ValueError
