import gguf
import numpy as np
import pytest

from ferrule.conformance.draws import random_weight
from ferrule.ir.dtypes import WEIGHT_TYPES
from tests.ir.weights import gguf_values


@pytest.mark.parametrize("dtype", WEIGHT_TYPES, ids=str)
def test_ids_and_sizes_are_ggufs(dtype):
    kind = gguf.GGMLQuantizationType[dtype.name.upper()]
    assert (dtype.gguf_id, dtype.block, dtype.block_bytes) == (kind, *gguf.GGML_QUANT_SIZES[kind])


@pytest.mark.parametrize("dtype", [dtype for dtype in WEIGHT_TYPES if dtype.quantized], ids=str)
def test_each_group_is_a_scaled_copy_of_the_described_levels(dtype):
    levels = np.array(dtype.codebook or np.arange(2**dtype.bits) - dtype.zero)
    values = gguf_values(random_weight(np.random.default_rng(0), dtype, 4, 256)).astype(float)
    for group in values.reshape(-1, dtype.group):
        if dtype.has_minimum:  # Only the differences are multiples of the scale.
            group = group - group.min()
        # The largest value stands for some level, and that choice gives the scale.
        peak = group[np.abs(group).argmax()] or 1
        codes = group / peak * levels[levels != 0, None]
        misses = np.abs(codes[..., None] - levels).min(-1).max(-1)
        assert misses.min() < 1e-3
