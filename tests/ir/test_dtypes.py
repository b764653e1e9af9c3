import gguf
import numpy as np
import pytest

from ferrule import ir
from ferrule.conformance.draws import layer_weight, random_weight
from ferrule.ir.dtypes import WEIGHT_TYPES
from tests.ir.weights import gguf_values


@pytest.mark.parametrize("dtype", WEIGHT_TYPES, ids=str)
def test_ids_sizes_and_values_are_ggufs(dtype):
    kind = gguf.GGMLQuantizationType[dtype.name.upper()]
    assert (dtype.gguf_id, dtype.block, dtype.block_bytes) == (kind, *gguf.GGML_QUANT_SIZES[kind])
    weight = random_weight(np.random.default_rng(0), dtype, 3, 512)
    np.testing.assert_array_equal(weight.values(), gguf_values(weight))


@pytest.mark.parametrize("dtype", [dtype for dtype in WEIGHT_TYPES if dtype.quantized], ids=str)
def test_each_group_is_a_scaled_copy_of_the_described_levels(dtype):
    levels = np.array(dtype.codebook or np.arange(2**dtype.bits) - dtype.zero)
    values = gguf_values(random_weight(np.random.default_rng(0), dtype, 4, 256)).astype(float)
    for group in values.reshape(-1, dtype.group):
        if dtype.has_minimum:  # Only the differences are multiples of the scale.
            group = group - group.min()
        if not group.any():  # Its scale is zero.
            continue
        # The largest value stands for some level, and that choice gives the scale.
        peak = group[np.abs(group).argmax()]
        codes = group / peak * levels[levels != 0, None]
        misses = np.abs(codes[..., None] - levels).min(-1).max(-1)
        assert misses.min() < 1e-3


@pytest.mark.parametrize("dtype", WEIGHT_TYPES, ids=str)
def test_a_grid_holds_the_magnitudes_of_the_levels(dtype):
    if dtype in (ir.IQ1_S, ir.IQ1_M):
        assert {*(8 * dtype.grid + 1).flat, *(8 * dtype.grid - 1).flat} == {*dtype.codebook}
    elif dtype.name.startswith(("iq2", "iq3")):
        assert {*dtype.grid.flat, *(-dtype.grid).flat} == {*dtype.codebook}
    else:
        assert dtype.grid is None


@pytest.mark.parametrize("dtype", WEIGHT_TYPES, ids=str)
def test_drawn_weights_have_sensible_sizes(dtype):
    rng = np.random.default_rng(0)
    for fill in (None, 0x00, 0x7F, 0x80, 0xFF):
        assert np.abs(gguf_values(random_weight(rng, dtype, 8, 256, fill=fill))).max() < 50
    values = gguf_values(layer_weight(rng, dtype, 16, 1024, gain=2)) * 32 / 2
    assert abs(values.mean()) < 0.15  # Q4_0's levels, -8 to 7, are themselves 0.11 off centre.
    assert 0.7 < values.std() < 1.42  # MXFP4's scale is a power of two.
