"""The synthetic models have real models' tensors, and run."""

import math
import shutil
from collections import Counter
from dataclasses import replace

import gguf
import numpy as np
import pytest

from benchmarks.synthetic import FILE_TYPES, SIZES, tensors, write
from ferrule import FerruleError, runtime


def nbytes(plan):
    return sum(dtype.nbytes(shape) for dtype, shape in plan.values())


def test_sizes_are_those_that_llama_cpp_prints_for_the_real_models():
    small = tensors(SIZES["1B"], "Q4_K_M")
    assert Counter(dtype.name for dtype, _ in small.values()) == {"f32": 33, "q4_k": 96, "q6_k": 17}
    assert round(nbytes(small) / 2**20, 2) == 762.81
    large = {kind: tensors(SIZES["8B"], kind) for kind in FILE_TYPES}
    gibibytes = {kind: round(nbytes(plan) / 2**30, 2) for kind, plan in large.items()}
    assert gibibytes == {"Q4_K_M": 4.58, "Q8_0": 7.95, "F16": 14.96}
    assert round(sum(math.prod(shape) for _, shape in large["F16"].values()) / 1e9, 2) == 8.03


@pytest.mark.parametrize("kind", FILE_TYPES)
def test_a_deep_model_has_finite_logits_of_about_unit_size(tmp_path, kind):
    size = replace(SIZES["tiny"], layers=32)
    write(tmp_path / "m.gguf", size, kind)
    with runtime.load(tmp_path / "m.gguf", "cpu", threads=1) as model:
        assert 0.7 < model.logits([5, 6, 7]).std() < 1.5


@pytest.mark.parametrize("kind", FILE_TYPES)
def test_a_matrix_longer_than_its_tile_reads_back_whole(tmp_path, kind):
    size = replace(SIZES["tiny"], layers=1, vocabulary=20_000, tied=True)
    write(tmp_path / "m.gguf", size, kind)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    assert stored.keys() == tensors(size, kind).keys()
    table = stored["token_embd.weight"]
    values = gguf.dequantize(table.data, table.tensor_type).astype(np.float32)
    assert values.shape == (20_000, 256)
    assert values[-100:].std() == pytest.approx(256**-0.5, rel=0.1)
    assert len({row.tobytes() for row in values}) == 8191


def test_a_full_disk_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(FerruleError, match="has 1,000,000,000 free"):
        write(tmp_path / "m.gguf", SIZES["8B"], "F16")
    assert not list(tmp_path.iterdir())
