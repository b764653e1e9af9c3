"""The loss of a language model."""

from __future__ import annotations

import numpy as np

from ferrule.ir.dtypes import F32, I32, Array
from ferrule.ir.op import op, require, require_floats
from ferrule.ir.ops.arithmetic import cast, equal, exp, log, reduce_max, reduce_sum, where
from ferrule.ir.tensor import Tensor, TensorType, constant


@op(rowwise=slice(2))
def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[TensorType, TensorType]:
    """Gives the slopes, softmax(logits) less 1 at the target, and each row's loss, whose gradient
    they are: log(sum(exp(logits))) less the target's logit.

    The logits are finite. A target that is out of range takes nothing off either.
    """
    require_floats(logits)
    require(len(logits.shape) == 2, "the logits must be [tokens, vocabulary]")
    require(targets.type == TensorType(I32, logits.shape[:1]), "needs an i32 for each token")
    return logits.type, TensorType(F32, targets.shape)


@cross_entropy.reference
def _(logits: Array, targets: Array) -> tuple[Array, Array]:
    wide, wanted = logits.astype(np.float64), targets[:, None] == np.arange(logits.shape[1])
    total = np.logaddexp.reduce(wide, axis=1)
    return np.exp(wide - total[:, None]) - wanted, total - (wide * wanted).sum(1)


@cross_entropy.decomposition
def _(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    wanted = equal(targets.reshape(*targets.shape, 1), constant(np.arange(logits.width)))
    weights = exp(logits - (peak := reduce_max(logits)))
    total = reduce_sum(weights)
    losses = log(total) + (peak - reduce_sum(where(wanted, logits, constant(0.0))))
    return weights / total - cast(wanted, dtype=F32), losses.reshape(*targets.shape)


cross_entropy.gradient(lambda dy, y, logits, targets: (y[0] * dy.reshape(*dy.shape, 1), None))
