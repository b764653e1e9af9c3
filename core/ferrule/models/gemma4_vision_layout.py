"""The safetensors of Gemma 4's encoder of pictures."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from ferrule.models import vision_layout as usual
from ferrule.models.gemma4_vision import ROPE_BASE, TOKENS
from ferrule.weights.layout import Table, TowerLayout
from ferrule.weights.pieces import Piece, SourceTensor
from ferrule.weights.rules import Linear, Parameter, Rule, Under, norm
from ferrule.weights.settings import Settings
from ferrule.weights.shelf import Shelf

_BOUNDS = "input_min", "input_max", "output_min", "output_max"


@dataclass(frozen=True)
class _Scalar:
    """A tensor with no axes, which GGUF has as a vector of one."""

    name: str

    def found(self, shelf: Shelf) -> bool:
        return shelf.has(self.name)

    def apply(self, shelf: Shelf) -> Iterator[SourceTensor]:
        vector = replace(shelf.take(self.name, ()), shape=(1,))
        yield shelf.give(self.name, vector.shape, [Piece.of(vector)])


def _block(vision: Settings, width: int, head_dim: int) -> list[Rule]:
    hidden = vision.count("intermediate_size", 3072)
    bounds = list(map(_Scalar, _BOUNDS)) if vision.flag("use_clipped_linears") else []

    def linear(source: str, target: str, rows: int, columns: int) -> Rule:
        matrix = Parameter("linear.weight", "weight", (rows, columns))
        return Under(f"{source}_proj.", f"{target}.", [matrix, *bounds])

    return [
        norm("input_layernorm", "ln1", width),
        *(linear(f"self_attn.{x}", f"attn_{x}", width, width) for x in "qkv"),
        *(norm(f"self_attn.{x}_norm", f"attn_{x}_norm", head_dim) for x in "qk"),
        linear("self_attn.o", "attn_out", width, width),
        norm("post_attention_layernorm", "attn_post_norm", width),
        norm("pre_feedforward_layernorm", "ln2", width),
        linear("mlp.gate", "ffn_gate", hidden, width),
        linear("mlp.up", "ffn_up", hidden, width),
        linear("mlp.down", "ffn_down", width, hidden),
        norm("post_feedforward_layernorm", "ffn_post_norm", width),
    ]


def table(config: Settings, processor: Settings, names: Collection[str]) -> Table:
    vision, text = config.section("vision_config"), config.section("text_config")
    width, heads = vision.count("hidden_size", 768), vision.count("num_attention_heads", 12)
    layers = usual.layer_count(vision, "num_hidden_layers", 16)
    patch, merge = vision.count("patch_size", 16), vision.count("pooling_kernel_size", 3)
    plain = {"num_key_value_heads": heads, "head_dim": width // heads}
    usual.require(vision, plain | {"hidden_activation": "gelu_pytorch_tanh"})
    usual.require(vision.section("rope_parameters"), {"rope_theta": ROPE_BASE})
    keys = {
        **usual.tower_keys(layers, width, heads, patch, vision.real("rms_norm_eps", 1e-6)),
        **usual.level_keys(processor.updated({"normalize": False}), 0.0, 1.0),
        "vision.projector.scale_factor": merge,
        "vision.max_soft_tokens": processor.count("max_soft_tokens", TOKENS),
        "vision.bidirectional": text.get("use_bidirectional_attention") == "vision",
    }
    filters = Parameter(
        "patch_embedder.input_proj.weight",
        "patch_embd.weight",
        (width, patch * patch * 3),
        lambda x: [x.reshape(width, patch, patch, 3).transpose(0, 3, 1, 2)],
        becomes=(width, 3, patch, patch),
    )
    tables = 2, vision.count("position_embedding_size", 10240), width
    block = _block(vision, width, width // heads)
    standards = ("std_bias", "std_scale") if vision.flag("standardize") else ()
    tower: list[Rule] = [
        filters,
        Parameter("patch_embedder.position_embedding_table", "position_embd.weight", tables),
        *(Under(f"encoder.layers.{at}.", f"blk.{at}.", block) for at in range(layers)),
        *(Parameter(name, name, (width,)) for name in standards),
    ]
    last = "model.embed_vision.embedding_projection", "mm.input_projection"
    projection = Linear(*last, text.count("hidden_size"), width)
    return Table(keys, [Under("model.vision_tower.", "v.", tower), projection])


TOWER = TowerLayout("gemma4v", ("model.vision_tower.", "model.embed_vision."), table)
