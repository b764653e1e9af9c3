"""What architectures are written with."""

from ferrule.nn.experts import Experts
from ferrule.nn.layers import feed_forward, gated, heads, layer_norm, linear, rms_norm, softcap
from ferrule.nn.parameters import Settings, Weights
from ferrule.nn.rotary import Rope, Rotation
from ferrule.nn.step import Encoder, Network, Step

__all__ = [
    "Encoder",
    "Experts",
    "Network",
    "Rope",
    "Rotation",
    "Settings",
    "Step",
    "Weights",
    "feed_forward",
    "gated",
    "heads",
    "layer_norm",
    "linear",
    "rms_norm",
    "softcap",
]
