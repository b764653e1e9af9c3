"""A weight's values as the gguf package decodes them, apart from our table of types."""

import gguf


def gguf_values(weight):
    kind = gguf.GGMLQuantizationType[weight.dtype.name.upper()]
    rows = weight.data.reshape(-1, weight.dtype.nbytes(weight.shape[-1:]))
    return gguf.dequantize(rows, kind).reshape(weight.shape)
