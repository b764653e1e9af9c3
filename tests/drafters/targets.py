"""Tiny targets of each architecture as GGUFs, each with its transformers model."""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from ferrule.weights import open_checkpoint
from tests.drafters.files import HEADS, VOCABULARY, Contents
from tests.models.configs import FULL
from tests.models.files import change_config, read_tensors, write_tensors
from tests.models.oracles import oracle_config, randomised
from tests.weights.builders import TOKENIZER, write_json

WITH_MTP = "qwen3_5_text", "qwen3_5_moe_text", "hy_v3"

_CHANGES = {
    "qwen3_5_text": {"rms_norm_eps": 1e-6},
    "qwen3_5_moe_text": {"rms_norm_eps": 1e-6},
    "gpt_oss": {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
}
"""Without these, llama.cpp runs the target itself otherwise than transformers does. It gives a
delta net the norms' epsilon, and rounds the ends of YaRN's ramp."""
_SCRATCH = tempfile.TemporaryDirectory()


@dataclass(frozen=True)
class Target:
    path: Path
    contents: Contents
    oracle: torch.nn.Module
    mtp: torch.nn.Module | None
    """transformers has no MTP head. This model of one layer is the head's block and last norm."""

    @torch.no_grad()
    def states(self, ids):
        """Each layer's input, the last one's output, and that through the final norm."""
        body, seen = self.oracle.model, []
        hooks = [
            part.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone()))
            for part in (*body.layers, body.norm)
        ]
        normed = body(torch.tensor([ids]), use_cache=False).last_hidden_state
        for hook in hooks:
            hook.remove()
        return [x[0].double().numpy() for x in (*seen, normed)]


def _saved(folder, kind, **changes):
    config = oracle_config(kind, vocab_size=VOCABULARY, **_CHANGES.get(kind, {}), **changes)
    randomised(oracle := AutoModelForCausalLM.from_config(config))
    oracle.save_pretrained(folder)
    write_json(folder / "tokenizer.json", TOKENIZER)
    return oracle


def _add_mtp(folder, kind):
    """Under the names that the publishers give its tensors."""
    if kind == "hy_v3":
        block = ends = "model.layers.3."
        names, layer = ("eh_proj", "enorm", "hnorm", "final_layernorm"), "mlp_layer_types"
        change_config(folder, num_nextn_predict_layers=1)
    else:
        block, ends, layer = "mtp.layers.0.", "mtp.", "layer_types"
        names = "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    one = {"num_hidden_layers": 1, layer: ["sparse" if kind == "hy_v3" else FULL]}
    head, own = _saved(folder / "mtp", kind, **one), read_tensors(folder / "mtp")
    random = np.random.default_rng(0)
    drawn = random.normal(0, 0.15, (48, 96)), *random.uniform(0.5, 1.5, (2, 48))
    (norm,) = (own[name] for name in own if name.endswith("model.norm.weight"))
    added = {block + name.partition("layers.0.")[2]: own[name] for name in own if ".0." in name}
    for name, values in zip(names, (*drawn, norm), strict=True):
        added[f"{ends}{name}.weight"] = values.astype("f4")
    write_tensors(folder, read_tensors(folder) | added)
    return head.model


@functools.cache
def target(kind):
    folder = Path(_SCRATCH.name, kind)
    oracle = _saved(folder, kind)
    mtp = _add_mtp(folder, kind) if kind in WITH_MTP else None
    checkpoint = open_checkpoint(folder)
    prefix = f"{checkpoint.metadata['general.architecture']}."
    keys = {
        k.removeprefix(prefix): v for k, v in checkpoint.metadata.items() if k.startswith(prefix)
    }
    tensors = {name: weight.values() for name, weight in checkpoint.tensors.items()}
    contents = Contents(prefix[:-1], keys, tensors)
    return Target(contents.write(folder.with_suffix(".gguf")), contents, oracle, mtp)


@functools.cache
def speculation(head):
    """The load options for one of `HEADS`, or for "mtp"."""
    if head == "mtp":
        return {"speculate": "mtp"}
    path = HEADS[head].write(Path(_SCRATCH.name, f"{head}.gguf"))
    return {"speculate": HEADS[head].architecture, "draft": path}
