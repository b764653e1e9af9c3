"""What a `Learner` trains, and how it takes a step."""

from __future__ import annotations

from dataclasses import dataclass

OPTIMIZERS = "adamw", "adamw_f16", "adamw_q8_0", "adamw_q6_k", "adamw_iq4_nl", "sgd"


@dataclass(frozen=True)
class Recipe:
    """Its values are already checked."""

    rank: int = 16
    alpha: float = 16.0
    targets: tuple[str, ...] = ()
    """Parts of tensors' names. With none, every matrix of the blocks but the experts' routers."""
    freeze_layers: int = 0
    seed: int = 0
    optimizer: str = "adamw"
    betas: tuple[float, float] = 0.9, 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    clip: float = 1.0
    """The largest norm of a step's gradient, or 0 for any."""
    micro_batch: int = 512
    """The most tokens that run at once. An example's last token does not run."""
    offload: bool = False
    """Whether gradients and moments are kept on the host."""
    recompute: bool | None = None
    """Whether the backward pass computes each layer's values anew from its input. By default it
    does if memory is short."""
