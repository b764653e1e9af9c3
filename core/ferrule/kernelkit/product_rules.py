"""Reads each op that is a matrix product as a `Product`, for a backend to lower."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ferrule.ir import Node
from ferrule.kernelkit.launch import Size
from ferrule.kernelkit.long_tail import LONG_TAIL
from ferrule.kernelkit.lowering import Lowering, Rule
from ferrule.kernelkit.products import Product
from ferrule.kernelkit.transposed import lower_in_slices, lower_in_tiles


def rules_for_products(lower: Callable[[Lowering, Product], None]) -> dict[str, Rule]:
    """Rules for `matmul`, its fusions, the products with experts and the transposed ones. Batched
    matrices are left to the portable kernel."""

    def plain(kit: Lowering, node: Node) -> None:
        product = _read(node)
        if all(len(w.shape) == 2 and not w.type.dim for w in product.matrices):
            lower(kit, product)
        else:
            LONG_TAIL["matmul"].lower(kit, node)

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
    varying = node.op.name != "matmul" and any(w.type.dim for w in node.inputs[node.op.matrices])
    return "a fused matrix must have a fixed number of rows" if varying else None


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
