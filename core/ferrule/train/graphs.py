"""The graphs of a micro-batch: its loss, and the gradients of the adapter."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ferrule import ir
from ferrule.compiler.adapt import LowRank, adapt
from ferrule.compiler.differentiate import gradients
from ferrule.ir import I32, Dim, Graph, Tensor, Weight
from ferrule.ir.ops.losses import cross_entropy
from ferrule.nn import Network
from ferrule.train.packing import HEAD_ROWS
from ferrule.train.parameters import Layer
from ferrule.train.recipe import Recipe
from ferrule.train.step import WholeStep


class _Piece(NamedTuple):
    """A few of the scored tokens. Their logits are gone before the next piece has any."""

    picks: Tensor
    picked: Tensor
    logits: Tensor
    slopes: Tensor
    losses: Tensor


class Forward:
    """The adapted network, up to its last layer's output. Each makes one graph."""

    def __init__(self, network: Network, layers: Sequence[Layer], recipe: Recipe) -> None:
        self._network, self._recipe = network, recipe
        self._step = step = WholeStep(Dim("tokens", recipe.micro_batch))
        self._places = {
            name: (layer, pool, 2 * at)
            for layer, pool in ((layer, layer.pool("parameters")) for layer in layers)
            for at, name in enumerate(layer.shapes)
        }
        self._layers = layers
        self._factors: dict[str, tuple[Tensor, Tensor]] = {}
        hidden = network.hidden(network.embed(step.tokens), step)
        named = {str(layer): x for layer, x in step.exposed.items()} | {"hidden": hidden}
        self._marks = adapt(Graph(named), self._terms).outputs

    def loss_graph(self) -> Graph:
        """Its outputs are the losses of the scored tokens, in pieces."""
        return Graph({str(at): piece.losses for at, piece in enumerate(self._pieces())})

    def gradient_graph(self, recompute: bool) -> Graph:
        """It also adds the gradient of their sum to each layer's pool, or with "adding" at 0,
        stores it there."""
        hidden, outputs = self._marks["hidden"], {}
        pool = ir.state("head_gradient", hidden.type.bounds)
        for at, piece in enumerate(self._pieces()):
            ((_, dpicked),) = gradients({piece.logits: piece.slopes}, [piece.picked])
            pool, outputs[str(at)] = ir.scatter(pool, piece.picks, dpicked), piece.losses
        scored = ir.input("scored", hidden.shape[:1], I32).reshape(hidden.shape[0], 1)
        dhidden = ir.where(scored, ir.gather(pool, self._step.rows), ir.constant(0.0))
        kept = self._marks.values() if recompute else None
        wanted = [x for pair in self._factors.values() for x in pair]
        return Graph(outputs, list(self._accumulated(gradients({hidden: dhidden}, wanted, kept))))

    def _terms(self, weight: Weight) -> list[LowRank]:
        if weight.name not in self._places:
            return []
        if weight.name not in self._factors:
            layer, pool, at = self._places[weight.name]
            self._factors[weight.name] = layer.factor(pool, at), layer.factor(pool, at + 1)
        return [LowRank(*self._factors[weight.name], self._recipe.alpha / self._recipe.rank)]

    def _pieces(self) -> Iterator[_Piece]:
        limit = self._recipe.micro_batch
        for start in range(0, limit, HEAD_ROWS):
            rows = [Dim(f"scored.{start}", min(HEAD_ROWS, limit - start))]
            picks, following = (ir.input(f"{x}.{start}", rows, I32) for x in ("picks", "following"))
            logits = self._network.logits(picked := ir.gather(self._marks["hidden"], picks))
            yield _Piece(picks, picked, logits, *cross_entropy.apply([logits, following], {}))

    def _accumulated(self, found: Iterable[tuple[Tensor, Tensor]]) -> Iterator[Tensor]:
        """Each layer's go to its pool as soon as they are all there."""
        adding, done = ir.input("adding", (), I32), {}
        factors = {
            layer.number: [x for name in layer.shapes for x in self._factors[name]]
            for layer in self._layers
        }
        owners = {x: layer for layer in self._layers for x in factors[layer.number]}
        for x, dx in found:
            layer, done[x] = owners[x], dx
            if all(each in done for each in factors[layer.number]):
                added = layer.joined(done[each] for each in factors[layer.number])
                pool = layer.pool("gradients")
                yield layer.stored(pool, ir.where(adding, pool, ir.constant(0.0)) + added)


def norm_graph(layers: Iterable[Layer]) -> Graph:
    """The sum of the squares of each layer's gradients."""
    pools = {str(layer.number): layer.pool("gradients") for layer in layers}
    return Graph({name: ir.reduce_sum(ir.reduce_sum(x * x), axis=0) for name, x in pools.items()})
