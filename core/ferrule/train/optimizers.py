"""An optimizer's step for one layer, as a graph, so that it runs wherever the layer's pools are.

AdamW's moments are kept with their bias corrected. Below F32 they are also kept in forms that
rounding cannot ruin, since gradients of 1e-8 and of 1 may share a block:

- The second, as the logarithm of its root, less the mean of its row. It cannot reach zero, and its
  error is relative.
- The first, divided by that root, which brings values of every size near 1.

Both are rounded at random. A step may change them by less than half a code, and with the nearest
code they would then stay as they are for ever.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ferrule import ir
from ferrule.ir import F16, F32, Q8_0, Array, DType, Graph, Tensor
from ferrule.ir.dtypes import BY_NAME, WRITABLE
from ferrule.train.parameters import ROW, Layer
from ferrule.train.recipe import Recipe

_LEAST_ROOT = 1e-18
"""Its square is a normal float32."""


def first_type(recipe: Recipe) -> DType:
    """That of the first moment. If it is not `WRITABLE`, the caller holds that moment between
    steps, and the graph has it as the input and the output "first"."""
    return BY_NAME[recipe.optimizer.partition("_")[2] or "f32"]


def update_graph(layer: Layer, recipe: Recipe) -> Graph:
    gradient = layer.pool("gradients") * ir.input("factor", ())
    outputs: dict[str, Tensor] = {}
    updates: list[Tensor] = []

    def moment(role: str, dtype: DType, width: int = ROW) -> _Moment:
        if dtype not in WRITABLE:
            return ir.input(role, layer.shape), lambda values: outputs.update({role: values})
        pool = layer.pool(role, dtype, width)
        return ir.cast(pool, dtype=F32), lambda values: updates.append(layer.stored(pool, values))

    if recipe.optimizer == "sgd":
        direction = gradient
    else:
        adam = _exact if first_type(recipe) is F32 else _rounded
        direction = adam(gradient, moment, recipe)
    change, pool = direction * ir.input("lr", ()), layer.pool("parameters")
    return Graph(outputs, [*updates, layer.stored(pool, pool * ir.input("decay", ()) - change)])


def update_inputs(
    layer: Layer, recipe: Recipe, step: int, lr: float, factor: float
) -> dict[str, Array]:
    """For step 1, 2 and so on. The gradients are multiplied by `factor`."""
    numbers = {"lr": lr, "decay": 1 - lr * recipe.weight_decay, "factor": factor}
    inputs = {name: np.array(number, np.float32) for name, number in numbers.items()}
    random = np.random.default_rng([recipe.seed, step, layer.number])
    for role, beta in zip(("first", "second"), recipe.betas, strict=True):
        inputs[f"{role}_share"] = np.array((1 - beta) / (1 - beta**step), np.float32)
        inputs[f"{role}_rows"] = random.random((layer.shape[0], 1), np.float32)
        inputs[f"{role}_columns"] = random.random(ROW, np.float32)
    return inputs


_Moment = tuple[Tensor, Callable[[Tensor], None]]
"""Its values, and what stores the next."""


def _mean(old: Tensor, new: Tensor, role: str) -> Tensor:
    share = ir.input(f"{role}_share", ())
    return old * (1 - share) + new * share


def _exact(gradient: Tensor, moment: Callable[..., _Moment], recipe: Recipe) -> Tensor:
    (first, store_first), (second, store_second) = moment("first", F32), moment("second", F32)
    store_first(first := _mean(first, gradient, "first"))
    store_second(second := _mean(second, gradient * gradient, "second"))
    return first / (ir.sqrt(second) + recipe.eps)


def _rounded(gradient: Tensor, moment: Callable[..., _Moment], recipe: Recipe) -> Tensor:
    second_type = F16 if first_type(recipe) is F16 else Q8_0
    ratios, store_ratios = moment("first", first_type(recipe))
    logs, store_logs = moment("second", second_type)
    centres, store_centres = moment("centres", F32, 1)
    root = ir.exp(logs + centres)
    # Far below eps a root has no effect, and would only stretch its block's range.
    least = ir.constant(max(recipe.eps / 128, _LEAST_ROOT))
    # Where there has been no gradient, a ratio is only the noise of its rounding.
    first = _mean(
        ir.where(ir.less(root, least * 4), ir.constant(0.0), ratios * root), gradient, "first"
    )
    root = ir.maximum(ir.sqrt(_mean(root * root, gradient * gradient, "second")), least)
    # With a short memory for the second moment, a ratio can pass what F16 holds.
    kept = ir.maximum(root, ir.maximum(first, -first) * 2.0**-15)
    store_ratios(_dithered(first / kept, first_type(recipe), "first"))
    logs = ir.log(root)
    store_centres(centres := ir.reduce_sum(logs) / ROW)
    store_logs(_dithered(logs - centres, second_type, "second"))
    return first / (root + recipe.eps)


def _dithered(x: Tensor, dtype: DType, role: str) -> Tensor:
    """Adds up to half a code either way, so that the nearest code is right on average."""
    noise = ir.input(f"{role}_rows", (x.shape[0], 1)) + ir.input(f"{role}_columns", (ROW,))
    noise = noise - ir.where(ir.less(noise, ir.constant(1.0)), ir.constant(0.5), ir.constant(1.5))
    finely = x * noise * 2.0**-10
    if dtype is F16:
        return x + finely
    shape, codes = (x.shape[0], ROW // dtype.group, dtype.group), 2 ** (dtype.bits - 1) - 1
    sizes = ir.maximum(x, -x).reshape(*shape)
    step = ir.reduce_max(sizes) / codes
    # A group's largest is stored as its scale, which is an f16.
    coarsely, finely = noise.reshape(*shape) * step, finely.reshape(*shape)
    return x + ir.where(ir.less(sizes, step * (codes - 0.5)), coarsely, finely).reshape(*x.shape)
