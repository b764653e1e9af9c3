"""The safetensors of SmolVLM and Idefics3: a Llama, and SigLIP."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import chain

from ferrule.models import llama_layout
from ferrule.models.vision_layout import layer_norm
from ferrule.weights.layout import Table, TowerLayout
from ferrule.weights.rules import Ignored, Linear, Parameter, Rule, Under
from ferrule.weights.settings import Settings

_PREFIXES = "model.vision_model.", "model.connector."
_SIGLIP = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}
"""What transformers assumes where a config says nothing."""
_LANCZOS = 1


def _text(config: Settings, names: Collection[str]) -> Table:
    table = llama_layout.dense(config, names)
    return Table(table.keys, chain(table.rules, [Ignored(*_PREFIXES)]))


def _block(width: int, hidden: int) -> list[Rule]:
    return [
        *layer_norm("layer_norm1", "ln1", width),
        *(
            Linear(f"self_attn.{x}_proj", f"attn_{x}", width, width, biased=True)
            for x in ("q", "k", "v", "out")
        ),
        *layer_norm("layer_norm2", "ln2", width),
        Linear("mlp.fc1", "ffn_up", hidden, width, biased=True),
        Linear("mlp.fc2", "ffn_down", width, hidden, biased=True),
    ]


def _channels(processor: Settings, key: str) -> list[float]:
    values = processor.get(key, [0.5] * 3)
    if not (isinstance(values, list) and all(type(x) in (int, float) for x in values)):
        raise processor.invalid(key, "a list of 3 numbers")
    return [*map(float, values)]


def _longest_edge(processor: Settings, tile: int) -> int:
    """Settings that an mmproj file cannot express are refused."""
    for flag in ("do_resize", "do_rescale", "do_normalize", "do_image_splitting"):
        if not processor.flag(flag, True):
            raise processor.unsupported(flag, "Only true is.")
    if processor.get("resample", _LANCZOS) != _LANCZOS:
        raise processor.unsupported("resample", f"Only {_LANCZOS}, which is Lanczos, is.")
    if processor.section("max_image_size").count("longest_edge", tile) != tile:
        raise processor.invalid("max_image_size", f"the encoder's image_size, {tile}")
    return processor.section("size").count("longest_edge", 4 * tile)


def _tower(config: Settings, processor: Settings, names: Collection[str]) -> Table:
    tower = Settings(config.path, {**_SIGLIP, **config.section("vision_config").values})
    if tower.get("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
        raise tower.unsupported("hidden_act", "Only 'gelu_pytorch_tanh' is.")
    width, hidden = tower.count("hidden_size"), tower.count("intermediate_size")
    tile, patch = tower.count("image_size"), tower.count("patch_size")
    layers, merge = tower.count("num_hidden_layers"), config.count("scale_factor", 2)
    projected = config.section("text_config").count("hidden_size")
    keys = {
        "use_gelu": True,
        "vision.projection_dim": projected,
        "vision.image_size": tile,
        "vision.patch_size": patch,
        "vision.embedding_length": width,
        "vision.feed_forward_length": hidden,
        "vision.block_count": layers,
        "vision.attention.head_count": tower.count("num_attention_heads"),
        "vision.attention.layer_norm_epsilon": tower.real("layer_norm_eps", 1e-6),
        "vision.image_mean": _channels(processor, "image_mean"),
        "vision.image_std": _channels(processor, "image_std"),
        "vision.projector.scale_factor": merge,
        "vision.preproc_image_size": _longest_edge(processor, tile),
    }
    places = (tile // patch) ** 2, width
    ends: list[Rule] = [
        Parameter(
            "embeddings.patch_embedding.weight", "patch_embd.weight", (width, 3, patch, patch)
        ),
        Parameter("embeddings.patch_embedding.bias", "patch_embd.bias", (width,)),
        Parameter("embeddings.position_embedding.weight", "position_embd.weight", places),
        *layer_norm("post_layernorm", "post_ln", width),
    ]
    blocks = (
        Under(f"{_PREFIXES[0]}encoder.layers.{layer}.", f"v.blk.{layer}.", _block(width, hidden))
        for layer in range(layers)
    )
    source = f"{_PREFIXES[1]}modality_projection.proj"
    connector = Linear(source, "mm.model.fc", projected, merge**2 * width)
    rules: list[Rule] = [Under(_PREFIXES[0], "v.", ends), connector]
    return Table(keys, chain(rules, blocks))


_LAYOUT = replace(
    llama_layout.LAYOUTS["llama"], table=_text, tower=TowerLayout("idefics3", _PREFIXES, _tower)
)
LAYOUTS = {"idefics3": _LAYOUT, "smolvlm": _LAYOUT}
