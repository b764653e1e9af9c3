"""GGUF adapters, against the `gguf` package's reader and writer."""

import gguf
import numpy as np
import pytest

from ferrule import runtime
from ferrule.errors import ModelError
from ferrule.weights.adapter import write_adapter
from tests.models.adapters import random_pairs, write_lora
from tests.models.tiny import write_llama

Q = "blk.0.attn_q.weight"
ONES = np.ones((4, 64), np.float32)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("adapter") / "base.gguf", text=False)


def test_the_file_has_the_keys_and_tensors_that_llama_cpp_reads(base, tmp_path):
    pairs = random_pairs(base, ["attn_k", "ffn_up"], rank=3)
    write_adapter(tmp_path / "lora.gguf", "llama", 6, pairs)
    reader = gguf.GGUFReader(tmp_path / "lora.gguf")
    assert {k: x.contents() for k, x in reader.fields.items() if not k.startswith("GGUF.")} == {
        "general.architecture": "llama",
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": 6.0,
        "ferrule.adapter.version": 1,
    }
    assert reader.fields["adapter.lora.alpha"].types == [gguf.GGUFValueType.FLOAT32]
    np.testing.assert_equal(
        {tensor.name: np.array(tensor.data) for tensor in reader.tensors},
        {f"{n}.lora_{h}": x for n in pairs for h, x in zip("ab", pairs[n], strict=True)},
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"keys": {"general.type": "model"}}, "general.type is 'model'"),
        ({"keys": {"adapter.type": None}}, "adapter.type is None"),
        ({"keys": {"ferrule.adapter.version": 2}}, "Upgrade"),
        ({"keys": {"adapter.alora.invocation_tokens": [1, 2]}}, "activated LoRA"),
        ({"alpha": float("nan")}, "alpha is nan"),
        ({"architecture": "qwen3"}, "architecture 'qwen3'"),
        ({"tensors": {f"{Q}.lora_b": None}}, f"no {Q}.lora_b"),
        ({"tensors": {f"{Q}.lora_c": ONES}}, "lora_c"),
        ({"tensors": {"x.weight.lora_a": ONES, "x.weight.lora_b": ONES}}, "adapts x.weight"),
        ({"tensors": {f"{Q}.lora_a": ONES.T.copy()}}, r"has shapes \[64, 4\]"),
        ({"tensors": {f"{Q}.lora_a": ONES * np.nan}}, "NaN"),
        ({"tensors": {f"{Q}.lora_a": None, f"{Q}.lora_b": None}}, "adapts no tensor"),
    ],
)
def test_a_bad_adapter_is_refused(base, change, cause, tmp_path):
    path = write_lora(tmp_path / "lora.gguf", random_pairs(base, [Q]), **change)
    with pytest.raises(ModelError, match=f"lora.gguf.*{cause}"):
        runtime.load(base, "cpu", lora=path)


def test_the_wrong_file_is_refused(base, tmp_path):
    path = write_lora(tmp_path / "lora.gguf", random_pairs(base, ["output_norm"]))
    with pytest.raises(ModelError, match=r"output_norm\.weight, which is neither a linear layer"):
        runtime.load(base, "cpu", lora=path)
    with pytest.raises(ModelError, match="it is an adapter"):
        runtime.load(path, "cpu")
    path.write_bytes(path.read_bytes()[:-40])
    wrong = {path: "cut short", base: "no LoRA", tmp_path: "not a PEFT", tmp_path / "x": "no such"}
    for lora, cause in wrong.items():
        with pytest.raises(ModelError, match=cause):
            runtime.load(base, "cpu", lora=lora)


def test_norms_in_an_adapter_are_skipped(base, tmp_path):
    extra = {"output_norm.weight": ONES[0]}
    path = write_lora(tmp_path / "lora.gguf", random_pairs(base, [Q]), tensors=extra)
    with runtime.load(base, "cpu", lora=path) as model:
        assert model.info.adapters == ((path, 1.0),)
