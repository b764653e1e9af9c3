"""What an architecture's author imports to describe its safetensors."""

from ferrule.models.decoder_layout import Sizes, attention, decoder, decoder_keys, feed_forward
from ferrule.weights.expert_rules import experts
from ferrule.weights.layout import Layout, Table
from ferrule.weights.rope_config import convert_rope
from ferrule.weights.rules import Either, Ignored, Linear, Parameter, Under, norm
from ferrule.weights.settings import Settings

__all__ = [
    "Either",
    "Ignored",
    "Layout",
    "Linear",
    "Parameter",
    "Settings",
    "Sizes",
    "Table",
    "Under",
    "attention",
    "convert_rope",
    "decoder",
    "decoder_keys",
    "experts",
    "feed_forward",
    "norm",
]
