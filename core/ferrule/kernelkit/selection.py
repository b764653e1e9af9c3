"""The rules for `top_k` and `route`. `kernels/selection.c` and `routing.c` have the methods."""

from __future__ import annotations

from ferrule.ir import Node
from ferrule.kernelkit.kernel import PORTABLE, read_defines
from ferrule.kernelkit.launch import Size
from ferrule.kernelkit.lowering import Argument, Lowering


def lower_top_k(kit: Lowering, node: Node) -> None:
    (x,), (y,), k = node.inputs, node.outputs, node.attrs["k"]
    rows, piles = Size.of(*x.shape[:-1]), -(-x.width // kit.threads)
    lists, kept = min(k, piles), min(k, kit.threads)
    every_pile, every_list = rows * piles, rows * lists
    dealt: dict[str, Argument] = {"x": x, "width": x.width, "piles": piles, "count": every_pile}
    keys = kit.scratch(4 * every_list.limit * kept)
    listed: dict[str, Argument] = {"keys": keys, "lists": lists, "kept": kept}
    if piles == 1:  # Its one list is the answer, and `x` only fills the place of the tops.
        kit.launch("sort_piles", every_pile, tops=x, indices=y, **dealt, **listed)
        return
    tops, indices = kit.scratch(8 * every_pile.limit), kit.scratch(keys.nbytes)
    piles_in_group = kit.threads // read_defines(PORTABLE / "selection.c")["RUN"]
    kit.launch("pile_tops", every_pile.tiles(piles_in_group), tops=tops, **dealt)
    kit.launch("sort_piles", every_pile, tops=tops, indices=indices, **dealt, **listed)
    kit.launch("merge_piles", every_list, indices=indices, y=y, k=k, count=every_list, **listed)


def lower_route(kit: Lowering, node: Node) -> None:
    (logits, *bias), (ids, weights) = node.inputs, node.outputs
    tokens = Size.of(logits.shape[0])
    kit.launch(
        "route",
        tokens,
        logits=logits,
        bias=bias[0] if bias else logits,
        ids=ids,
        weights=weights,
        places=kit.scratch(logits.type.nbytes),
        experts=logits.width,
        k=ids.width,
        biased=len(bias),
        softmax=node.attrs["scoring"] == "softmax",
        normalized=bool(node.attrs["normalize"]),
        scale=node.attrs["scale"],
        tokens=tokens,
    )
