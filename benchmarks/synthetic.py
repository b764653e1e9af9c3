"""Writes a model with a real one's shapes and types, random weights and no tokenizer.

    python benchmarks/synthetic.py 8B Q4_K_M OUT.gguf
    python benchmarks/synthetic.py gemma4-1B Q4_K_M OUT.gguf

It runs at the real model's speed. Each matrix repeats a few megabytes of random blocks, so writing
takes no longer than the disk does.
"""

from __future__ import annotations

import argparse
import functools
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import gguf
import numpy as np

from ferrule import FerruleError, ir
from ferrule.conformance.draws import layer_weight
from ferrule.errors import InputError

if TYPE_CHECKING or __package__:
    from .blueprints import SIZES, decoder, llama, mix
else:  # Run as a script, or imported by one beside it.
    from blueprints import SIZES, decoder, llama, mix

__all__ = ["FILE_TYPES", "SIZES", "Size", "tensors", "write"]

Size = llama.Llama
FILE_TYPES = mix.FILE_TYPES

_SPAN = 256
"""A whole number of any type's blocks."""
_PERIOD = 8191
"""In spans. It is prime, so that this many rows in a row all differ."""

Plan = dict[str, tuple[ir.DType, tuple[int, ...]]]


def tensors(size: decoder.Blueprint, file_type: str) -> Plan:
    parts = size.parts()
    return {name: (dtype, parts[name].shape) for name, dtype in mix.types(parts, file_type).items()}


def write(path: Path, size: decoder.Blueprint, file_type: str) -> None:
    plan = tensors(size, file_type)
    needed = sum(dtype.nbytes(shape) for dtype, shape in plan.values())
    if needed > (free := shutil.disk_usage(path.parent).free):
        raise InputError(f"The model takes {needed:,} bytes, and {path.parent} has {free:,} free.")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft, rng = Path(folder, path.name), np.random.default_rng(0)
        _write_header(draft, size, file_type, plan)
        with draft.open("ab") as file:
            for name, part in size.parts().items():
                file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
                for piece in _pieces(rng, plan[name][0], part):
                    file.write(piece.data)
        draft.replace(path)


def _write_header(path: Path, size: decoder.Blueprint, file_type: str, plan: Plan) -> None:
    writer = gguf.GGUFWriter(path, size.architecture)
    if (label := f"MOSTLY_{file_type}") in gguf.LlamaFileType.__members__:
        writer.add_file_type(gguf.LlamaFileType[label])
    writer.add_tokenizer_model("none")  # With a vocab_size, it lets llama.cpp load the file.
    adders: dict[type, Callable[..., None]] = {
        int: writer.add_uint32,
        float: writer.add_float32,
        list: writer.add_array,
    }
    for key, value in size.settings().items():
        adders[type(value)](f"{size.architecture}.{key}", value)
    for name, (dtype, shape) in plan.items():
        kind = gguf.GGMLQuantizationType(dtype.gguf_id)
        # Any NumPy type but uint8 means that the shape counts values, not bytes.
        writer.add_tensor_info(name, shape, np.dtype("f4"), dtype.nbytes(shape), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()


def _pieces(rng: np.random.Generator, dtype: ir.DType, part: decoder.Part) -> Iterator[ir.Array]:
    if part.values is not None:
        yield part.values.astype(np.float32)
        return
    if len(part.shape) == 1:
        yield (part.gain * rng.uniform(0.5, 1.5, part.shape)).astype(np.float32)
        return
    tile, left = _tile(dtype, part.shape[-1], part.gain), dtype.nbytes(part.shape)
    start = int(rng.integers(_PERIOD)) * dtype.nbytes([_SPAN])
    while left:
        piece = tile[start : start + left]
        yield piece
        start, left = 0, left - len(piece)


@functools.cache
def _tile(dtype: ir.DType, columns: int, gain: float) -> ir.Array:
    """A product with rows that long is `gain` times its input, so any depth stays finite."""
    gain *= (_SPAN / columns) ** 0.5
    return layer_weight(np.random.default_rng(columns), dtype, _PERIOD, _SPAN, gain).data


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("file_type", choices=FILE_TYPES)
    parser.add_argument("path", type=Path)
    args = parser.parse_args()
    if args.path.exists():
        parser.error(f"{args.path} exists. Name a new file.")
    try:
        write(args.path, SIZES[args.size], args.file_type)
    except (FerruleError, OSError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
