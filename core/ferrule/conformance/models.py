"""Tiny Llama models with random weights, on the engine's own graphs: prefill, then decode."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from ferrule import ir
from ferrule.conformance.case import FINE_CACHES, Family
from ferrule.conformance.draws import layer_weight, normal
from ferrule.conformance.trial import Step, Trial
from ferrule.engine.cache import PAGE_SIZE, CacheLayout
from ferrule.engine.graphs import step_graph
from ferrule.ir import DType, Weight
from ferrule.models.llama import llama as build_llama
from ferrule.nn import Network, Settings, Weights

_LAYERS, _VOCABULARY = 2, 67
_BRANCH = (2 * _LAYERS) ** -0.5
"""The size of what a layer adds to the residual. At 1, rounding errors grow from layer to layer."""
_PAGES = np.array([[3, 0], [1, 2]], np.int32)
"""Of each of the two sequences."""

_STEPS = (
    ((300, 1), (20, 0), 0),
    ((300, 16), (11, 30), 2),
    ((1, 1), (1, 0), 1),
    ((1, 1), (1, 0), 1),
    ((16, 16), (1, 4), 2),
)
"""A plan's limits on tokens and outputs, each sequence's new tokens, and how many get logits."""


def _llama(rng: Generator, dtype: DType) -> Network:
    width, hidden, head_dim = (256, 256, 64) if dtype.block == 256 else (96, 160, 32)
    kv_width = width // head_dim // (2 if width == 256 else 3) * head_dim
    # As in a K-quant file, a few matrices have a finer type.
    finer = ir.Q6_K if dtype.block == 256 else dtype

    def matrix(rows: int, columns: int, dtype: DType = dtype, gain: float = 1) -> Weight:
        return layer_weight(rng, dtype, rows, columns, gain)

    def gain() -> Weight:
        return Weight("gain", ir.F32, (width,), ir.F32.encode(1 + normal(rng, width) / 4))

    tensors = {"token_embd": matrix(_VOCABULARY, width, finer, width**0.5), "output_norm": gain()}
    tensors["output"] = matrix(_VOCABULARY, width, finer)
    for layer in range(_LAYERS):
        block = {
            "attn_norm": gain(),
            "attn_q": matrix(width, width),
            "attn_k": matrix(kv_width, width),
            "attn_v": matrix(kv_width, width, finer),
            "attn_output": matrix(width, width, dtype, _BRANCH),
            "ffn_norm": gain(),
            "ffn_gate": matrix(hidden, width),
            "ffn_up": matrix(hidden, width),
            "ffn_down": matrix(width, hidden, finer, _BRANCH),
        }
        tensors.update((f"blk.{layer}.{name}", weight) for name, weight in block.items())
    metadata = {
        "llama.block_count": _LAYERS,
        "llama.context_length": 2 * PAGE_SIZE,
        "llama.embedding_length": width,
        "llama.attention.head_count": width // head_dim,
        "llama.attention.head_count_kv": kv_width // head_dim,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    weights = Weights({f"{name}.weight": weight for name, weight in tensors.items()})
    return build_llama(Settings(metadata, "llama"), weights)


def _steps(rng: Generator, network: Network, cache: DType) -> Iterator[Step]:
    layout, cached = CacheLayout(cache, network.context), np.zeros(2, int)
    graphs = {limits: step_graph(network, layout, *limits) for limits, _, _ in _STEPS}
    for limits, counts, outputs in _STEPS:
        sequences = np.repeat([0, 1], counts)
        positions = np.concatenate([cached[s] + np.arange(counts[s]) for s in (0, 1)])
        cached += counts
        inputs = {
            "tokens": rng.integers(0, _VOCABULARY, len(positions)),
            "sequences": sequences,
            "positions": positions,
            "ends": positions + 1,
            "slots": _PAGES[sequences, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE,
            "page_table": _PAGES[: sequences[-1] + 1],
            "rows": np.cumsum(counts)[:outputs] - 1,
        }
        yield graphs[limits], {name: array.astype(np.int32) for name, array in inputs.items()}


def llama(rng: Generator, weights: DType, cache: DType) -> Trial:
    steps = list(_steps(rng, _llama(rng, weights), cache))
    states = steps[0][0].states
    pools = {name: np.zeros((_PAGES.size, *x.type.bounds[1:])) for name, x in states.items()}
    return Trial(steps, pools, whole=True)


_WEIGHTS = ir.F32, ir.F16, ir.Q8_0, ir.Q4_0, ir.Q4_K

# One q4_0 code that rounds the other way moves a key by a third of its size. No bound on the logits
# both allows that and catches a fault, so that cache is checked only op by op.
FAMILIES = [Family("model/llama", llama, {"weights": _WEIGHTS, "cache": FINE_CACHES})]
