"""Opens a GGUF file, or a set of shards, as a checkpoint."""

from __future__ import annotations

import itertools
import mmap
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from ferrule.errors import ModelError
from ferrule.ir.dtypes import BY_GGUF_ID, I32, WEIGHT_TYPES
from ferrule.ir.weight import Weight
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.gguf_header import TensorEntry, parse_header
from ferrule.weights.mapping import FETCH_AGAIN, expand_path, map_file

_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.I)
_I64 = 27
"""The type of a drafter's list of token ids."""


def read_metadata(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    """The metadata of one GGUF file, even if its tensors are absent or of unsupported types."""
    file = expand_path(path)
    with map_file(file) as data:
        return MappingProxyType(parse_header(data, file).metadata)


def read_packed_metadata(path: Path) -> dict[str, bytes]:
    """Each value as the file has it, with its type, for copying to another file unchanged."""
    with map_file(path) as data:
        return {key: data[span] for key, span in parse_header(data, path).spans.items()}


def open_gguf(path: Path) -> Checkpoint:
    """Any shard of a set opens the whole set."""
    given = _open_one(path)
    count = given.metadata.get("split.count", 1)
    if count in (0, 1):
        return given
    paths = shard_paths(path)
    if len(paths) != count or path not in paths:
        raise ModelError(
            f"{path} is one of {count!r:.40} shards, but its name does not say so. Shards must "
            "keep their names, such as model-00001-of-00003.gguf."
        )
    for number, shard in enumerate(paths, 1):
        if not shard.exists():
            raise ModelError(
                f"Shard {number} of {count} is missing: there is no {shard}. "
                "Fetch every shard into the same folder."
            )
    return _join([given if shard == path else _open_one(shard) for shard in paths])


def shard_paths(path: Path) -> tuple[Path, ...]:
    return tuple(map(path.with_name, shard_names(path.name)))


def shard_names(name: str) -> list[str]:
    """The names of all the files of the model that the file `name` belongs to, in order."""
    parts = _SHARD.fullmatch(name)
    if parts is None or int(parts["count"]) == 0:
        return [name]
    return [
        f"{parts['stem']}-{number:05}-of-{parts['count']}{parts['suffix']}"
        for number in range(1, int(parts["count"]) + 1)
    ]


def _join(shards: list[Checkpoint]) -> Checkpoint:
    first = shards[0]
    total = first.metadata.get("split.tensors.count")
    tensors: dict[str, Weight] = {}
    for index, shard in enumerate(shards):
        mismatch = f"{shard.path} does not match the other shards"
        cure = "Fetch all the shards again, from one source."
        expected = {"split.no": index, "split.count": len(shards), "split.tensors.count": total}
        for key, value in expected.items():
            if (found := shard.metadata.get(key)) != value:
                raise ModelError(f"{mismatch}: its {key} is {found!r:.40}, not {value}. {cure}")
        if repeated := tensors.keys() & shard.tensors.keys():
            raise ModelError(f"{mismatch}: tensor {min(repeated)} appears twice. {cure}")
        tensors.update(shard.tensors)
    if total not in (None, len(tensors)):
        raise ModelError(
            f"The shards of {first.path} hold {len(tensors)} tensors, not the {total!r:.40} that "
            "they declare. Fetch them all again, from one source."
        )
    return Checkpoint(first.path, first.metadata, MappingProxyType(tensors))


def _open_one(path: Path) -> Checkpoint:
    data = map_file(path)
    try:
        header = parse_header(data, path)
        weights = [_weight(entry, data, header.data_start, path) for entry in header.tensors]
        for before, after in itertools.pairwise(sorted(weights, key=lambda w: w.offset)):
            if before.offset + before.nbytes > after.offset:
                raise ModelError(
                    f"{path} is damaged: tensors {before.name} and {after.name} overlap. "
                    "Fetch it again."
                )
    except ModelError:
        data.close()  # The traceback would keep it open for as long as the error is kept.
        raise
    tensors = {
        weight.name: _narrowed(weight) if entry.type_id == _I64 else weight
        for entry, weight in zip(header.tensors, weights, strict=True)
    }
    return Checkpoint(path, MappingProxyType(header.metadata), MappingProxyType(tensors))


def _weight(entry: TensorEntry, data: mmap.mmap, data_start: int, path: Path) -> Weight:
    if entry.type_id == _I64 and len(entry.shape) == 1:
        entry = replace(entry, type_id=I32.gguf_id, shape=(*entry.shape, 2))
    dtype = BY_GGUF_ID.get(entry.type_id)
    if dtype is None:
        supported = ", ".join(known.name.upper() for known in WEIGHT_TYPES)
        raise ModelError(
            f"{path}: tensor {entry.name} has {_describe_type(entry.type_id)}. "
            f"Use a file with only these types: {supported}."
        )
    if entry.shape[-1] % dtype.block:
        raise ModelError(
            f"{path} is damaged: tensor {entry.name} has rows of {entry.shape[-1]:,} values, not "
            f"a multiple of {dtype.name.upper()}'s block of {dtype.block}. Fetch it again."
        )
    start = data_start + entry.offset
    end = start + dtype.nbytes(entry.shape)
    if end >= 1 << 48:
        raise ModelError(
            f"{path} is damaged: tensor {entry.name} has an absurd shape or offset "
            f"({entry.shape} at byte {start:,}). Fetch it again."
        )
    if end > len(data):
        raise ModelError(
            f"{path} is cut short: tensor {entry.name} ends at byte {end:,} but the file has "
            f"{len(data):,}. {FETCH_AGAIN}"
        )
    return Weight(entry.name, dtype, entry.shape, data, start)


def _narrowed(halves: Weight) -> Weight:
    """A number too large for an I32 becomes the largest that is not."""
    values = halves.data.view(np.int64).clip(-(2**31), 2**31 - 1)
    return Weight(halves.name, I32, values.shape, I32.encode(values))


def _describe_type(type_id: int) -> str:
    from gguf import GGMLQuantizationType  # Slow to import, so only on the way to an error.

    try:
        return f"type {GGMLQuantizationType(type_id).name}, which is not supported yet"
    except ValueError:
        return f"the unknown type {type_id}"
