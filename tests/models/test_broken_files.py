"""Each tensor of each architecture in turn is missing or misshapen, and the error names it."""

import re
from dataclasses import replace

import numpy as np
import pytest

from ferrule import ModelError
from ferrule.engine.graphs import trace_network
from ferrule.ir import F32, Weight
from ferrule.weights import conversion, open_checkpoint
from ferrule.weights.safetensors_file import read_safetensors
from tests.models.configs import ORACLES
from tests.models.oracles import FUSED, saved_case

OPTIONAL = {
    "bert": r"(attn_(q|k|v|output)|ffn_(up|down))\.bias|token_types",
    "gemma4": r"layer_output_scale|ffn_down_exps\.scale|blk\.1\.attn_v",
    "hy_v3": "exp_probs_b",
    "qwen2": "bias",
}
"""What some GGUF of the architecture does without, besides an output matrix."""
FIRST_PARTS = ("_gate_up_exps", "_gate_exps"), ("_qkv_gate", "_qkv"), ("_beta_alpha", "_alpha")
"""Without a fused tensor, a file lacks the separate ones."""


def damaged(tensors, name):
    """Without the tensor, then with each of its axes longer by one."""
    yield {other: weight for other, weight in tensors.items() if other != name}
    for longer in np.eye(len(tensors[name].shape), dtype=int):
        shape = tuple((tensors[name].shape + longer).tolist())
        yield {**tensors, name: Weight(name, F32, shape, F32.encode(np.ones(shape)))}


@pytest.mark.parametrize("kind", ORACLES)
def test_in_safetensors(monkeypatch, kind):
    folder, _ = saved_case(kind)
    stored = read_safetensors(folder)
    for name in [name for name in stored if not name.startswith("pooler.")]:
        for tensors in damaged(stored, name):
            monkeypatch.setattr(conversion, "read_safetensors", lambda _, found=tensors: found)
            with pytest.raises(ModelError, match=re.escape(name)):
                open_checkpoint(folder)


def complaint(checkpoint, tensors):
    try:
        trace_network(replace(checkpoint, tensors=tensors))
    except ModelError as error:
        return str(error)
    return None


@pytest.mark.parametrize("case", [*ORACLES, FUSED])
def test_in_a_gguf(case):
    checkpoint = open_checkpoint(saved_case(case)[0])
    architecture = checkpoint.metadata["general.architecture"]
    for name in [name for name in checkpoint.tensors if not re.match(r"blk\.[2-9]", name)]:
        missing, *misshapen = (complaint(checkpoint, x) for x in damaged(checkpoint.tensors, name))
        if missing is None:
            assert name == "output.weight" or re.search(OPTIONAL[architecture], name)
        else:
            assert any(name.replace(*parts) in missing for parts in FIRST_PARTS), name
        if architecture == "bert" and re.match(r"(token_embd|position_embd|token_types)\.", name):
            del misshapen[0]  # Its tables may have any number of rows.
        assert all(name in str(message) for message in misshapen), (name, misshapen)


def test_mixtral_with_a_tensor_for_each_expert_is_explained():
    checkpoint = open_checkpoint(saved_case("mixtral")[0])
    tensors = {name: x for name, x in checkpoint.tensors.items() if "_exps" not in name}
    for name in checkpoint.tensors.keys() - tensors.keys():
        for expert, values in enumerate(checkpoint.tensors[name].values()):
            own = name.replace("_exps", f".{expert}")
            tensors[own] = Weight(own, F32, values.shape, F32.encode(values))
    assert "a tensor for each expert" in complaint(checkpoint, tensors)
