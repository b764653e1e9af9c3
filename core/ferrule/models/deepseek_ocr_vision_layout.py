"""The safetensors of DeepSeek-OCR's encoder. Its publisher's code fixes the width of each MLP,
whatever `mlp_ratio` the config has."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ferrule.models import vision_layout as usual
from ferrule.models.deepseek_ocr_vision import CLIP_EPS, OVERVIEW, TILE
from ferrule.models.sam import GLOBAL_LAYERS, PATCH
from ferrule.models.vision_layout import biased, layer_norm
from ferrule.weights.layout import Table, TowerLayout
from ferrule.weights.rules import Ignored, Parameter, Rule, Under
from ferrule.weights.settings import Settings

_MLP_RATIO = 4
_MARKS = "image_newline", "view_seperator"


def _convolution(source: str, target: str, out: int, channels: int, size: int) -> Rule:
    return Parameter(f"{source}.weight", f"{target}.weight", (out, channels, size, size))


def _sam_block(width: int, heads: int, side: int) -> list[Rule]:
    offsets = 2 * side - 1, width // heads
    return [
        *layer_norm("norm1", "pre_ln", width),
        biased("attn.qkv", "attn.qkv", 3 * width, width),
        *(Parameter(f"attn.rel_pos_{x}", f"attn.pos_{x}.weight", offsets) for x in "hw"),
        biased("attn.proj", "attn.out", width, width),
        *layer_norm("norm2", "post_ln", width),
        biased("mlp.lin1", "mlp.lin1", _MLP_RATIO * width, width),
        biased("mlp.lin2", "mlp.lin2", width, _MLP_RATIO * width),
    ]


def _sam(vision: Settings, out: int) -> tuple[dict[str, Any], list[Rule]]:
    sam = vision.section("width").section("sam_vit_b")
    layers, width, heads = usual.layer_count(sam, "layers"), sam.count("width"), sam.count("heads")
    usual.require(sam, {"global_attn_indexes": [at for at in GLOBAL_LAYERS if at < layers]})
    grid, window = vision.count("image_size", OVERVIEW) // PATCH, vision.count("window_size", 14)
    neck, channels = sam.count("output_channels", 256), sam.get("downsample_channels", [512, out])
    match channels:
        case [int(between), last] if between > 0 and last == out:
            pass
        case _:
            raise sam.invalid("downsample_channels", f"two counts, of which the last is {out}")
    sides = [grid if at in GLOBAL_LAYERS else window for at in range(layers)]
    keys = {
        "vision.sam.block_count": layers,
        "vision.sam.embedding_length": width,
        "vision.sam.head_count": heads,
        "vision.window_size": window,
    }
    return keys, [
        _convolution("patch_embed.proj", "patch_embd", width, 3, PATCH),
        Parameter("patch_embed.proj.bias", "patch_embd.bias", (width,)),
        Parameter("pos_embed", "pos_embd.weight", (1, grid, grid, width)),
        *(
            Under(f"blocks.{at}.", f"blk.{at}.", _sam_block(width, heads, side))
            for at, side in enumerate(sides)
        ),
        _convolution("neck.0", "neck.0", neck, width, 1),
        *layer_norm("neck.1", "neck.1", neck),
        _convolution("neck.2", "neck.2", neck, neck, 3),
        *layer_norm("neck.3", "neck.3", neck),
        _convolution("net_2", "net_2", between, neck, 3),
        _convolution("net_3", "net_3", out, between, 3),
    ]


def _clip(clip: Settings) -> tuple[dict[str, Any], list[Rule]]:
    layers, width = usual.layer_count(clip, "layers"), clip.count("width")
    patch = clip.count("patch_size", 14)
    places = (clip.count("image_size", 224) // patch) ** 2 + 1
    block = [
        *layer_norm("layer_norm1", "ln1", width),
        biased("self_attn.qkv_proj", "attn_qkv", 3 * width, width),
        biased("self_attn.out_proj", "attn_out", width, width),
        *layer_norm("layer_norm2", "ln2", width),
        biased("mlp.fc1", "ffn_up", _MLP_RATIO * width, width),
        biased("mlp.fc2", "ffn_down", width, _MLP_RATIO * width),
    ]
    return usual.tower_keys(layers, width, clip.count("heads"), patch, CLIP_EPS), [
        Ignored("embeddings.patch_embedding.", "embeddings.position_ids"),
        Parameter("embeddings.class_embedding", "class_embd", (width,)),
        Parameter("embeddings.position_embedding.weight", "position_embd.weight", (places, width)),
        *layer_norm("pre_layrnorm", "pre_ln", width),
        *(Under(f"transformer.layers.{at}.", f"blk.{at}.", block) for at in range(layers)),
    ]


def table(config: Settings, processor: Settings, names: Collection[str]) -> Table:
    vision = config.section("vision_config")
    clip = vision.section("width").section("clip-l-14-224")
    inner = clip.count("width")
    width = config.updated(config.section("language_config").values).count("hidden_size")
    (sam_keys, sam_rules), (clip_keys, clip_rules) = _sam(vision, inner), _clip(clip)
    keys = {
        **sam_keys,
        **clip_keys,
        **usual.level_keys(processor, 0.5, 0.5),
        "vision.preproc_image_size": vision.count("image_size", OVERVIEW),
        "vision.preproc_tile_size": processor.count("tile_size", TILE),
    }
    rules = [
        Under("sam_model.", "v.sam.", sam_rules),
        Under("vision_model.", "v.", clip_rules),
        biased("projector.layers", "mm.model.fc", width, 2 * inner),
        *(Parameter(name, f"v.{name}", (width,)) for name in _MARKS),
    ]
    return Table(keys, [Under("model.", "", rules)])


_PARTS = "sam_model.", "vision_model.", "projector.", *_MARKS
TOWER = TowerLayout("deepseekocr", tuple(f"model.{part}" for part in _PARTS), table)
