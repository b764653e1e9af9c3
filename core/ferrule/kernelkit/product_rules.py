"""Reads each op that is a matrix product as a `Product`, for a backend to lower."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from ferrule.ir import Node
from ferrule.kernelkit.launch import Size
from ferrule.kernelkit.lowering import Lowering, Rule
from ferrule.kernelkit.products import Product
from ferrule.kernelkit.transposed import lower_in_slices, lower_in_tiles

Features = TypeVar("Features")


def rules_for_products(
    features: Features,
    matvec: Callable[[Lowering, Product, Features], None],
    tiled: Callable[[Lowering, Product, Features], None],
    suits_matvec: Callable[[Product, Features], bool] = lambda *_: True,
) -> dict[str, Rule]:
    """Rules for `matmul`, its fusions, the products with experts and the transposed ones, from a
    backend's two kernels. `matvec` is given up to three matrices at once. A token's bits differ
    between the two, so a deterministic device takes `matvec` for any batch."""

    def lower(kit: Lowering, product: Product) -> None:
        if (kit.deterministic or product.few) and suits_matvec(product, features):
            for first in range(0, len(product.targets), 3):
                matvec(kit, replace(product, targets=product.targets[first : first + 3]), features)
        else:
            tiled(kit, product, features)

    def plain(kit: Lowering, node: Node) -> None:
        lower(kit, _read(node))

    def routed(kit: Lowering, node: Node) -> None:
        (x, ids, *gates, w), (y,) = node.inputs, node.outputs
        lower(kit, Product(x, [(w, y)], gate=gates[0] if gates else None, ids=ids, **node.attrs))

    def summed(kit: Lowering, node: Node) -> None:
        (x, ids, weights, w), (y,) = node.inputs, node.outputs
        products = kit.scratch(y.type.nbytes * ids.width)
        lower(kit, Product(x, [(w, products)], ids=ids))
        shape = {"slots": ids.width, "width": y.width}
        kit.each("sum_slots", Size.of(*y.shape), products=products, weights=weights, y=y, **shape)

    return {
        **dict.fromkeys(("matmul", "matmul_add"), Rule(plain, declines=_declines)),
        "norm_matmul": Rule(plain, ("eps",), _declines),
        "norm_glu": Rule(plain, ("eps", "activation"), _declines),
        "expert_matmul": Rule(routed),
        "expert_glu": Rule(routed, ("activation",)),
        "expert_sum": Rule(summed),
        "matmul_transposed": Rule(partial(lower_in_slices, lower)),
        "expert_transposed": Rule(lower_in_tiles),
    }


def _declines(node: Node) -> str | None:
    """The portable `matmul` takes what this leaves."""
    fixed = all(len(w.shape) == 2 and not w.type.dim for w in node.inputs[node.op.matrices])
    return None if fixed else "a fused matrix must have a fixed number of rows"


def _read(node: Node) -> Product:
    x, second = node.inputs[:2]
    weights = node.inputs[node.op.matrices]
    product = Product(x, list(zip(weights[-len(node.outputs) :], node.outputs, strict=True)))
    if node.op.name == "matmul_add":
        return replace(product, residual=second)
    if node.op.name == "matmul":
        return product
    gate = weights[0] if node.op.name == "norm_glu" else None
    return replace(product, gain=second, gate=gate, **node.attrs)
