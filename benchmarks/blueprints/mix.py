"""The type that llama-quantize gives each tensor."""

from __future__ import annotations

from ferrule import ir
from ferrule.ir.dtypes import BY_NAME

from .decoder import Parts

FILE_TYPES = {"Q4_K_M": ir.Q4_K, "Q8_0": ir.Q8_0, "F16": ir.F16}


def types(parts: Parts, file_type: str) -> dict[str, ir.DType]:
    """The name of a weight type puts every matrix that can be quantized in that type."""
    usual = FILE_TYPES.get(file_type) or BY_NAME[file_type.lower()]
    chosen = dict.fromkeys(parts, usual)
    if file_type == "Q4_K_M":
        chosen |= dict.fromkeys(_finer(parts), ir.Q6_K)
    for name, part in parts.items():
        if len(part.shape) == 1 or _role(name) in ("ffn_gate_inp", "ssm_conv1d"):
            chosen[name] = ir.F32
        elif _role(name) == "per_layer_model_proj" and usual.quantized:
            chosen[name] = ir.BF16  # It is left as it was trained.
    return chosen


def _role(name: str) -> str:
    return name.removesuffix(".weight").rpartition(".")[2]


def _finer(parts: Parts) -> list[str]:
    """The logits, and half of the matrices that give values or end a feed-forward. Tied embeddings
    count as logits, and take the per-layer table with them."""

    def named(*roles: str) -> list[str]:
        return [name for name in parts if _role(name) in roles]

    finer = named("output") or named("token_embd", "per_layer_token_embd")
    for names in named("attn_v", "attn_qkv"), named("ffn_down", "ffn_down_exps"):
        middle = range(len(names) // 8, 7 * len(names) // 8)
        finer += [name for at, name in enumerate(names) if at not in middle or at in middle[2::3]]
    return finer
