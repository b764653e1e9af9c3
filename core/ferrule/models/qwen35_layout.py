"""The safetensors of Qwen3.5, dense or with experts, with the head that drafts further tokens."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from ferrule.ir import Array
from ferrule.models import decoder_layout as usual
from ferrule.models.decoder_layout import FULL, SILU, Sizes
from ferrule.models.qwen35_vision_layout import TOWER
from ferrule.weights.expert_rules import experts
from ferrule.weights.layout import Layout, Table
from ferrule.weights.rope_config import convert_rope, rope_settings
from ferrule.weights.rules import Arrange, Linear, Parameter, Rule, Under, norm
from ferrule.weights.settings import Settings

_SHIFT = 1
"""It is added to the weight of every norm but the delta net's."""


@dataclass(frozen=True)
class _DeltaNet:
    taps: int
    key_heads: int
    key_dim: int
    heads: int
    value_dim: int

    @classmethod
    def read(cls, config: Settings) -> _DeltaNet:
        names = "conv_kernel_dim num_key_heads key_head_dim num_value_heads value_head_dim"
        net = cls(*(config.count(f"linear_{name}") for name in names.split()))
        if net.heads % net.key_heads:
            raise config.invalid("linear_num_key_heads", f"a divisor of the {net.heads} heads")
        return net

    def keys(self) -> dict[str, int]:
        return {
            "ssm.conv_kernel": self.taps,
            "ssm.state_size": self.key_dim,
            "ssm.group_count": self.key_heads,
            "ssm.time_step_rank": self.heads,
            "ssm.inner_size": self.heads * self.value_dim,
        }

    def rules(self, width: int) -> list[Rule]:
        heads, inner, taps = self.heads, self.heads * self.value_dim, self.taps
        keys = 2 * self.key_heads * self.key_dim
        mixed, rows, values = keys + inner, self._tiled(), self._tiled(start=keys)
        conv = "conv1d.weight", "ssm_conv1d.weight"
        return [
            Linear("in_proj_qkv", "attn_qkv", mixed, width, values),
            Linear("in_proj_z", "attn_gate", inner, width, rows),
            Linear("in_proj_b", "ssm_beta", heads, width, rows),
            Linear("in_proj_a", "ssm_alpha", heads, width, rows),
            Parameter(*conv, (mixed, 1, taps), values, becomes=(mixed, taps)),
            Parameter("dt_bias", "ssm_dt.bias", (heads,), rows),
            Parameter("A_log", "ssm_a", (heads,), rows, lambda logs: -np.exp(logs)),
            norm("norm", "ssm_norm", self.value_dim),
            Parameter("out_proj.weight", "ssm_out.weight", (width, inner), self._tiled_columns),
        ]

    def _tiled(self, start: int = 0) -> Arrange:
        """The value heads of one key head are neighbours in the source. In GGUF, head h has key
        head h mod `key_heads`. This moves their rows, which begin at `start`."""

        def arrange(x: Array) -> list[Array]:
            grouped = x[start:].reshape(
                self.key_heads, -1, (len(x) - start) // self.heads, *x.shape[1:]
            )
            return [x[:start], grouped.swapaxes(0, 1)] if start else [grouped.swapaxes(0, 1)]

        return arrange

    def _tiled_columns(self, x: Array) -> list[Array]:
        return [x.reshape(len(x), self.key_heads, -1, self.value_dim).swapaxes(1, 2)]


def _sections(config: Settings) -> list[int]:
    rope = rope_settings(config)
    sections = rope.get("mrope_section", [11, 11, 10])
    listed = isinstance(sections, list) and len(sections) == 3
    if not listed or any(type(size) is not int or not 0 <= size < 1 << 16 for size in sections):
        raise rope.invalid("mrope_section", "three counts")
    return [*sections, 0]


def _drafter(sizes: Sizes, block: list[Rule], home: str, blocks: int) -> Iterator[Rule]:
    for at in range(blocks):
        yield Under(f"{home}layers.{at}.", f"blk.{sizes.layers + at}.", block)
    ends = [
        Linear("fc", "eh_proj", sizes.width, 2 * sizes.width),
        norm("pre_fc_norm_embedding", "enorm", sizes.width, _SHIFT),
        norm("pre_fc_norm_hidden", "hnorm", sizes.width, _SHIFT),
        norm("norm", "shared_head_norm", sizes.width, _SHIFT),
    ]
    if blocks:
        yield Under(home, f"blk.{sizes.layers}.nextn.", ends)


def _table(
    config: Settings, names: Collection[str], feed: list[Rule], own: dict[str, Any]
) -> Table:
    sizes, net = Sizes.read(config), _DeltaNet.read(config)
    period = config.count("full_attention_interval", 4)
    recurs = usual.marked_layers(
        config, ("linear_attention", FULL), lambda at: (at + 1) % period > 0
    )
    shared = [*usual.block_norms(sizes, "post_attention_norm", _SHIFT), *feed]
    full = [*usual.attention(sizes, queries=2), *usual.head_norms(sizes, _SHIFT), *shared]
    linear = [Under("linear_attn.", "", net.rules(sizes.width)), *shared]
    # By the tensors, since transformers saves the config's key and not the head.
    home = "model.mtp." if any(name.startswith("model.mtp.") for name in names) else "mtp."
    drafting = usual.count_blocks(names, f"{home}layers.")
    rope, divisors = convert_rope(config, sizes.head_dim, partial=True)
    keys = {
        **usual.decoder_keys(config, sizes, drafting),
        **net.keys(),
        **rope,
        "rope.dimension_sections": _sections(config),
        "full_attention_interval": period,
        "attention.recurrent_layers": recurs + [False] * drafting,
    }
    body = usual.decoder(config, names, lambda at: linear if recurs[at] else full, shift=_SHIFT)
    return Table(keys | own, chain(body, _drafter(sizes, full, home, drafting), divisors))


def dense(config: Settings, names: Collection[str]) -> Table:
    feed = usual.feed_forward(config.count("intermediate_size"), config.count("hidden_size"))
    return _table(config, names, feed, {})


def with_experts(config: Settings, names: Collection[str]) -> Table:
    hidden, width = config.count("moe_intermediate_size"), config.count("hidden_size")
    count, shared = usual.expert_count(config), config.count("shared_expert_intermediate_size")
    gate = "shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"
    sparse = [
        Linear("gate", "ffn_gate_inp", count, width),
        experts(count, hidden, width, fused=True),
        *usual.feed_forward(shared, width, "shared_expert", "_shexp"),
        Parameter(*gate, (1, width), becomes=(width,)),
    ]
    keys = usual.expert_keys(config, hidden) | {"expert_shared_feed_forward_length": shared}
    return _table(config, names, [Under("mlp.", "", sparse)], keys)


_DEFAULTS = {
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
}
_ONLY = {"hidden_act": SILU}
_DENSE = Layout("qwen35", dense, _DEFAULTS | {"num_key_value_heads": 4}, _ONLY)
_SPARSE = Layout("qwen35moe", with_experts, _DEFAULTS | {"num_key_value_heads": 2}, _ONLY)

LAYOUTS = {
    "qwen3_5": replace(_DENSE, tower=TOWER),
    "qwen3_5_text": _DENSE,
    "qwen3_5_moe": replace(_SPARSE, tower=TOWER),
    "qwen3_5_moe_text": _SPARSE,
}
