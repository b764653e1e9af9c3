"""Oracles in the forms that publishers release: multimodal, with a drafting head, or in MXFP4."""

import copy

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.models.configs import ORACLES, SHARED
from tests.models.files import change_config, read_tensors, write_tensors
from tests.models.oracles import oracle_config, randomised, saved_oracle

_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_QWEN_TOWER = {**_TOWER, "depth": 1, "num_heads": 2, "out_hidden_size": 48, "patch_size": 2}
_GEMMA_TOWER = {**_TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
_GEMMA4_TOWER = {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
WRAPPERS = {
    "qwen3_5": ("qwen3_5_text", {"vision_config": _QWEN_TOWER}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": _QWEN_TOWER}),
    "gemma3": ("gemma3_text", {"vision_config": _GEMMA_TOWER | {"image_size": 32}}),
    "gemma4": ("gemma4_text", {"vision_config": _GEMMA_TOWER | _GEMMA4_TOWER}),
    "gemma4_unified": ("gemma4_dense", {}),
}
"""By `model_type`: the oracle inside, and the rest of the config."""


def saved_wrapper(folder, model_type, tied=True):
    kind, rest = WRAPPERS[model_type]
    text = SHARED | ORACLES[kind] | {"tie_word_embeddings": tied}
    text.pop("model_type", None)
    if model_type == "gemma3":  # Its wrapper's head leaves out the cap, and no such model has one.
        text["final_logit_softcapping"] = None
    values = copy.deepcopy({"text_config": text, "tie_word_embeddings": tied, **rest})
    oracle = AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **values))
    expected = randomised(oracle)
    oracle.save_pretrained(folder)
    return expected


def saved_with_drafter(folder, kind):
    """transformers drops the head, so this one is a copy of the second layer, and new ends."""
    expected, random = saved_oracle(folder, kind), np.random.default_rng(0)
    tensors = read_tensors(folder)
    if kind == "hy_v3":
        block = ends = "model.layers.3."
        join, *norms = "eh_proj", "enorm", "hnorm", "final_layernorm"
        change_config(folder, num_nextn_predict_layers=1)
    else:
        block, ends = "mtp.layers.0.", "mtp."
        join, *norms = "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
        change_config(folder, mtp_num_hidden_layers=1)
    for name, values in list(tensors.items()):
        if ".layers.1." in name:
            tensors[block + name.partition(".layers.1.")[2]] = values
    shapes = {join: (48, 96)} | dict.fromkeys(norms, 48)
    tensors |= {f"{ends}{name}.weight": random.random(shapes[name], "f4") for name in shapes}
    write_tensors(folder, tensors)
    return expected


def saved_mxfp4(folder):
    """gpt-oss with random codes and exponents, which transformers decodes for the oracle."""
    oracle = AutoModelForCausalLM.from_config(oracle_config("gpt_oss", hidden_size=64))
    random, packed = np.random.default_rng(0), {}

    def pack(oracle):
        for name, values in oracle.named_parameters():
            if name.endswith("_proj"):
                count, columns, rows = values.shape
                grid, least = (count, rows, columns // 32), 118 if "down" in name else 123
                packed[f"{name}_blocks"] = blocks = random.integers(0, 256, (*grid, 16), np.uint8)
                packed[f"{name}_scales"] = scales = random.integers(
                    least, least + 3, grid, np.uint8
                )
                parts = torch.tensor(blocks), torch.tensor(scales)
                values.copy_(convert_moe_packed_tensors(*parts, dtype=torch.float32))

    expected = randomised(oracle, adjust=pack)
    oracle.save_pretrained(folder)
    plain = {name: x for name, x in read_tensors(folder).items() if not name.endswith("_proj")}
    write_tensors(folder, plain | packed)
    change_config(folder, quantization_config={"quant_method": "mxfp4"})
    return expected
