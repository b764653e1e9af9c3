"""pocket-tts's flow head, which takes noise to the next latent in one step."""

from __future__ import annotations

import itertools

import numpy as np

from ferrule import ir, nn
from ferrule.errors import ModelError
from ferrule.ir import Tensor
from ferrule.nn import Weights

_EPS = 1e-6
_TIME_EPS = 1e-5


def silu(x: Tensor) -> Tensor:
    return ir.glu(x, x, activation="sigmoid")


def centred(x: Tensor) -> Tensor:
    return x - ir.reduce_sum(x) / x.width


def time_embedding(time: float, w: Weights, width: int) -> Tensor:
    frequencies = w.tensor("freqs", None)
    angles = frequencies.reshape(1, frequencies.width) * time
    x = nn.linear(silu(nn.linear(ir.concat(ir.cos(angles), ir.sin(angles)), w.up)), w.down, width)
    # Its norm divides by the unbiased deviation, and yet leaves the mean in.
    deviations = centred(x)
    variance = ir.reduce_sum(deviations * deviations) / (width - 1)
    return x / ir.sqrt(variance + _TIME_EPS) * w.tensor("norm", width)


def modulation(condition: Tensor, w: Weights, parts: int) -> list[Tensor]:
    width = condition.width
    whole = nn.linear(condition, w, parts * width)
    return [ir.narrow(whole, start=at * width, stop=(at + 1) * width) for at in range(parts)]


def block(x: Tensor, condition: Tensor, w: Weights) -> Tensor:
    shift, scale, gate = modulation(condition, w.ada, 3)
    modulated = nn.layer_norm(x, w.norm, _EPS) * (scale + 1) + shift
    return x + gate * nn.linear(silu(nn.linear(modulated, w.up)), w.down, x.width)


def sample(hidden: Tensor, noise: Tensor, w: Weights) -> Tensor:
    """A head with time embeddings gives the mean velocity from time 0 to 1. One without them was
    trained by drifting, and gives the latent itself."""
    x = nn.linear(noise, w.input_proj)
    if (width := x.width) < 2:
        raise ModelError("its flow head is 1 wide")
    condition = nn.linear(hidden, w.cond_embd, width)
    if timed := w.time[0].has("freqs"):
        start, end = (time_embedding(time, w.time[time], width) for time in (0, 1))
        condition = condition + (start + end) / 2
    condition = silu(condition)
    for at in itertools.takewhile(lambda at: w.blk[at].up, itertools.count()):
        x = block(x, condition, w.blk[at])
    shift, scale = modulation(condition, w.final.ada, 2)
    normed = ir.rms_norm(centred(x), ir.constant(np.ones(width)), eps=_EPS)
    result = nn.linear(normed * (scale + 1) + shift, w.final.proj, noise.width)
    return noise + result if timed else result
