"""What architectures are written with."""

from ferrule.nn.decoder import Config, Decoder, Stack, join, project
from ferrule.nn.experts import Experts
from ferrule.nn.layers import feed_forward, gated, heads, layer_norm, linear, rms_norm, softcap
from ferrule.nn.parameters import Settings, Weights
from ferrule.nn.rotary import Rope, Rotation
from ferrule.nn.step import Encoder, Network, Step

__all__ = [
    "Config",
    "Decoder",
    "Encoder",
    "Experts",
    "Network",
    "Rope",
    "Rotation",
    "Settings",
    "Stack",
    "Step",
    "Weights",
    "feed_forward",
    "gated",
    "heads",
    "join",
    "layer_norm",
    "linear",
    "project",
    "rms_norm",
    "softcap",
]
