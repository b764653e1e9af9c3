"""Maps the safetensors files of a folder as weights, under their own names."""

from __future__ import annotations

from pathlib import Path

from safetensors import SafetensorError, safe_open

from ferrule.errors import ModelError
from ferrule.ir.dtypes import BF16, F16, F32, DType
from ferrule.ir.weight import Weight
from ferrule.weights.mapping import FETCH_AGAIN, map_file
from ferrule.weights.settings import read_settings
from ferrule.weights.shelf import BYTES

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_FLOATS = {"F32": F32, "F16": F16, "BF16": BF16}
# For MXFP4's blocks, and for the list of positions that BERT's checkpoints keep.
_DTYPES = _FLOATS | {"U8": BYTES, "I64": DType("i64", -1, 1, 8, bits=64)}


def weight_file_names(folder: Path) -> list[str]:
    """The files that hold the folder's weights, whether or not they are there."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    index = read_settings(folder / INDEX)
    names = index.section("weight_map").values.values()
    if not names or not all(map(_is_file_name, names)):
        raise index.invalid("weight_map", "a map from tensors to safetensors files in this folder")
    return sorted(set(names))


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and Path(name).name == name


def read_safetensors(folder: Path) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    for name in weight_file_names(folder):
        path = folder / name
        if not path.exists():
            raise ModelError(f"{folder} is missing its weights file {name}. Fetch it again.")
        for weight in read_file(path):
            if weights.setdefault(weight.name, weight) is not weight:
                raise ModelError(f"{path} repeats tensor {weight.name} of another shard.")
    return weights


def read_file(path: Path) -> list[Weight]:
    data = map_file(path)
    try:
        with safe_open(path, framework="numpy") as file:
            slices = [(name, file.get_slice(name)) for name in file.offset_keys()]
            entries = [(name, part.get_dtype(), tuple(part.get_shape())) for name, part in slices]
    except (SafetensorError, OSError) as error:
        data.close()
        raise ModelError(f"{path} is cut short or damaged ({error}). {FETCH_AGAIN}") from error

    # The library gives no offsets, but it has checked that the tensors lie end to end.
    offset = 8 + int.from_bytes(data[:8], "little")
    weights = []
    for name, stored, shape in entries:
        if stored not in _DTYPES:
            raise ModelError(
                f"{path}: tensor {name} has type {stored}, which is not supported. "
                f"Use a checkpoint in one of {', '.join(_FLOATS)}, or a GGUF."
            )
        weights.append(Weight(name, _DTYPES[stored], shape, data, offset))
        offset += weights[-1].nbytes
    return weights
