"""Writes a converted folder as a Q8_0 GGUF, a few megabytes at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ferrule.ir.dtypes import F32, Q8_0, DType
from ferrule.ir.weight import Weight
from ferrule.weights.conversion import SourceTensor
from ferrule.weights.progress import Bar, HiddenBar

_VALUE_TYPES = {
    bool: gguf.GGUFValueType.BOOL,
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    str: gguf.GGUFValueType.STRING,
    list: gguf.GGUFValueType.ARRAY,
}


def write_q8_0(
    path: Path, metadata: Mapping[str, Any], tensors: Sequence[SourceTensor], *, progress: bool
) -> None:
    metadata = {
        **metadata,
        "general.file_type": int(gguf.LlamaFileType.MOSTLY_Q8_0),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    weights = [tensor.stored for tensor in tensors]
    _write_header(path, metadata, weights)
    total = sum(_target_type(weight).nbytes(weight.shape) for weight in weights)
    bar_class = Bar if progress else HiddenBar
    with (
        path.open("ab") as file,
        bar_class(desc="Quantizing to Q8_0", total=total, unit="B", unit_scale=True) as bar,
        np.errstate(all="ignore"),  # A block of denormals overflows its inverse scale.
    ):
        for tensor in tensors:
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            for slab in tensor.slabs(_target_type(tensor.stored)):
                file.write(slab.data)
                bar.update(len(slab))
        file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))


def _target_type(weight: Weight) -> DType:
    if len(weight.shape) == 1:
        return F32
    return Q8_0 if weight.shape[-1] % Q8_0.block == 0 else weight.dtype


def _write_header(path: Path, metadata: dict[str, Any], weights: Sequence[Weight]) -> None:
    """The `gguf` package writes only the header, because it wants each tensor whole."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, _VALUE_TYPES[type(value)])
    for weight in weights:
        dtype = _target_type(weight)
        stored_as = gguf.GGMLQuantizationType(dtype.gguf_id)
        # Any NumPy type but uint8 says that the shape counts values and not bytes.
        writer.add_tensor_info(
            weight.name, weight.shape, np.dtype(np.float32), dtype.nbytes(weight.shape), stored_as
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
