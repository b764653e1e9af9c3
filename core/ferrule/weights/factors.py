"""Fits low-rank factors to the tensors that a GGUF really has: stacked, fused or apart."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ferrule.weights.adapter import TABLE
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.routes import Factors, Route
from ferrule.weights.rules import Shape

_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
"""Those that a file may have as one, whose rows are those of the parts in turn."""


def as_stored(
    found: Iterable[tuple[Route, Factors]], shapes: Mapping[str, Shape], base: Checkpoint
) -> dict[str, Factors]:
    """By the base's names. `shapes` has all the tensors that the layout's rules can give."""
    pairs, experts = {}, defaultdict[str, dict[int, Factors]](dict)
    for route, factors in found:
        if route.expert is None:
            pairs[route.target] = factors
        else:
            experts[route.target][route.expert] = factors
    pairs |= {name: _stacked(each, shapes[name]) for name, each in experts.items()}
    for block, fused in itertools.product({name.rsplit(".", 2)[0] for name in pairs}, _FUSED):
        whole, *parts = (f"{block}.{role}.weight" for role in (fused, *_FUSED[fused]))
        if not all(part in shapes for part in parts):
            continue
        if whole in base.tensors and any(part in pairs for part in parts):
            pairs[whole] = _fused([(pairs.pop(part, None), shapes[part]) for part in parts])
        elif whole in pairs and whole not in base.tensors:
            (a, b), ends = pairs.pop(whole), np.cumsum([shapes[part][-2] for part in parts])
            for part, rows in zip(parts, np.split(b, ends[:-1], axis=-2), strict=True):
                pairs[part] = Factors(a, rows)
    for name, (a, b) in pairs.items():
        scale = name.removesuffix("weight") + "scale"
        if name == TABLE:
            pairs[name] = Factors(a.T, b)
        # A scale that the model was trained with acts on PEFT's terms, and in a GGUF none does.
        elif b.ndim == 3 and scale in shapes and scale in base.tensors:
            pairs[name] = Factors(a, b * base.tensors[scale].values().reshape(-1, 1, 1))
    return dict(sorted(pairs.items()))


def _stacked(experts: Mapping[int, Factors], shape: Shape) -> Factors:
    """Zeros make up for a lower rank, and for an expert that has none."""
    (count, rows, columns), rank = shape, max(len(a) for a, _ in experts.values())
    stack = Factors(*(np.zeros((count, *x), np.float32) for x in ((rank, columns), (rows, rank))))
    for at, (a, b) in experts.items():
        stack.a[at, : len(a)], stack.b[at, :, : len(a)] = a, b
    return stack


def _fused(parts: Sequence[tuple[Factors | None, Shape]]) -> Factors:
    """The ranks add up, and each part's b has its own rows and columns of the whole."""
    present = [factors for factors, _ in parts if factors]
    a = np.concatenate([factors.a for factors in present], axis=-2)
    blocks, first = [], 0
    for factors, shape in parts:
        block = np.zeros((*(factors.b.shape if factors else shape)[:-1], a.shape[-2]), np.float32)
        if factors:
            block[..., first : first + factors.b.shape[-1]] = factors.b
            first += factors.b.shape[-1]
        blocks.append(block)
    return Factors(a, np.concatenate(blocks, axis=-2))
