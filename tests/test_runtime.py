import math
import re
from pathlib import Path

import numpy as np
import pytest

from ferrule import BackendError, InputError, runtime
from tests.models.tiny import VOCABULARY, write_llama


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("runtime") / "m.gguf", head_dim=16)


def test_a_loaded_model_describes_itself(path):
    (cpu,) = (device for device in runtime.devices() if device.backend == "cpu")
    with runtime.load(str(path), cpu.id, threads=1, context=100, strict=True) as model:
        info = model.info
        assert (info.path, info.architecture, info.context) == (path, "llama", 100)
        assert (info.vocabulary, info.file_type) == (VOCABULARY, "(guessed) all F32")
        assert info.metadata["llama.block_count"] == 2
        assert info.tensors["blk.0.attn_k.weight"] == runtime.TensorInfo((16, 64), "f32", 4096)
        assert list(model.placement.ops) == [cpu.id]
        assert model.placement.fallbacks == model.placement.decomposed == ()


@pytest.mark.parametrize("backend", ["abacus", "cpu:9"])
def test_an_unavailable_backend_is_never_swapped(path, backend):
    with pytest.raises(BackendError, match=backend):
        runtime.load(path, backend)


BAD_OPTIONS = {
    "threads": [0, -1, 10**6, 1.5, math.nan, "2", True],
    "gpu_layers": [-1, 1.5, "all", True, math.inf],
    "context": [0, 2**24 + 1],
    "prefill_chunk": [0, 8193],
    "kv_type": ["q3", 16, "q8_0"],  # The heads are too small for blocks of 32.
    "strict": ["yes"],
    "deterministic": [2],
    "progress": ["no"],
    "quantize": ["q2", "q8_0"],
    "n_ctx": [512],
}


@pytest.mark.parametrize("name", BAD_OPTIONS)
def test_bad_load_options(path, name):
    for value in BAD_OPTIONS[name]:
        with pytest.raises(InputError, match=name):
            runtime.load(path, "cpu", **{name: value})


def test_compile_takes_a_graph():
    with pytest.raises(InputError, match=r"ir\.Graph, not str"):
        runtime.compile("x + 1")


def test_the_graph_in_the_manual():
    manual = (Path(__file__).parents[1] / "docs" / "python.md").read_text(encoding="utf-8")
    names = {}
    exec(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[-1], names)
    np.testing.assert_allclose(names["y"], np.exp(names["rows"] @ names["weight"].T), rtol=1e-5)
