"""The safetensors of Qwen3.5's encoder of pictures."""

from __future__ import annotations

from collections.abc import Collection

from ferrule.models import vision_layout as usual
from ferrule.models.qwen35_vision import EPS, ROPE_BASE
from ferrule.models.vision_layout import biased, layer_norm
from ferrule.weights.layout import Table, TowerLayout
from ferrule.weights.rules import Parameter, Rule, Under
from ferrule.weights.settings import Settings

_HOMES = "model.visual.", "visual."
_ONLY = {"hidden_act": "gelu_pytorch_tanh", "in_channels": 3, "temporal_patch_size": 2}


def _areas(processor: Settings) -> dict[str, int]:
    """The least and most pixels of a picture, under their older names or their newer."""
    size, areas = processor.section("size"), {}
    for older, newer in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
        source, key = (processor, older) if processor.get(older) else (size, newer)
        if source.get(key):
            areas[f"vision.image_{older}"] = min(source.count(key), 1 << 24)
    return areas


def _frame(at: int, target: str, width: int, patch: int) -> Rule:
    """GGUF has the filters of each frame apart."""
    names = "patch_embed.proj.weight", f"v.patch_embd.{target}"
    shape, each = (width, 3, 2, patch, patch), (width, 3, patch, patch)
    return Parameter(*names, shape, lambda x: [x[:, :, at]], becomes=each)


def table(config: Settings, processor: Settings, names: Collection[str]) -> Table:
    vision = config.section("vision_config")
    usual.require(vision, _ONLY | {"deepstack_visual_indexes": []})
    usual.require(vision.section("rope_parameters"), {"rope_theta": ROPE_BASE})
    width, hidden = vision.count("hidden_size", 1152), vision.count("intermediate_size", 4304)
    layers, heads = usual.layer_count(vision, "depth", 27), vision.count("num_heads", 16)
    patch, merge = vision.count("patch_size", 16), vision.count("spatial_merge_size", 2)
    keys = {
        **usual.tower_keys(layers, width, heads, patch, EPS),
        **usual.level_keys(processor, 0.5, 0.5),
        **_areas(processor),
        "vision.spatial_merge_size": merge,
    }
    block = [
        *layer_norm("norm1", "ln1", width),
        biased("attn.qkv", "attn_qkv", 3 * width, width),
        biased("attn.proj", "attn_out", width, width),
        *layer_norm("norm2", "ln2", width),
        biased("mlp.linear_fc1", "ffn_up", hidden, width),
        biased("mlp.linear_fc2", "ffn_down", width, hidden),
    ]
    places, merged = vision.count("num_position_embeddings", 2304), merge**2 * width
    rules = [
        _frame(0, "weight", width, patch),
        _frame(1, "weight.1", width, patch),
        Parameter("patch_embed.proj.bias", "v.patch_embd.bias", (width,)),
        Parameter("pos_embed.weight", "v.position_embd.weight", (places, width)),
        *(Under(f"blocks.{at}.", f"v.blk.{at}.", block) for at in range(layers)),
        *layer_norm("merger.norm", "v.post_ln", width),
        biased("merger.linear_fc1", "mm.0", merged, merged),
        biased("merger.linear_fc2", "mm.2", vision.count("out_hidden_size", 3584), merged),
    ]
    home = next(home for home in _HOMES if any(name.startswith(home) for name in names))
    return Table(keys, [Under(home, "", rules)])


TOWER = TowerLayout("qwen3vl_merger", _HOMES, table)
