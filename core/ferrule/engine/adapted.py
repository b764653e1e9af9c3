"""A network with LoRA adapters, whose scales are an input with a row for each token.

So requests with different adapters share a step. The adapters of one matrix are joined along their
rank, so that a step has as many ops for several as for one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ferrule import ir
from ferrule.compiler.adapt import LowRank, adapt
from ferrule.engine.paged import Chunk
from ferrule.engine.roster import Loaded, Roster
from ferrule.errors import ModelError
from ferrule.ir import Array, Dim, Graph, Tensor, Weight
from ferrule.nn import Encoder, Network, Step
from ferrule.weights.adapter import HEAD, TABLE, Adapter

_INPUT = "lora"

_Columns = tuple[tuple[int, float], ...]
"""For each step along a joined rank: whose it is, and that pair's own scale."""


class _Joined(NamedTuple):
    a: Tensor
    b: Tensor
    columns: _Columns


class Adapted:
    """It traces as its base does, and `rewrite` then adds the adapters to a step's graph."""

    def __init__(self, base: Encoder, adapters: Sequence[tuple[Adapter, float]]) -> None:
        self._base = base
        self.context, self.vocabulary = base.context, base.vocabulary
        self.roster = Roster(
            tuple(
                Loaded(x.path, scale, x.digest, x.nbytes, x.task_name, x.prompt_prefix)
                for x, scale in adapters
            )
        )
        self._usual = self.roster.conditions(None).scales
        files = [adapter for adapter, _ in adapters]
        names = dict.fromkeys(name for adapter in files for name in adapter.pairs)
        self._joined = {name: _join(name, files) for name in names}

    def embed(self, tokens: Tensor) -> Tensor:
        return self._base.embed(tokens)

    def hidden(self, x: Tensor, step: Step) -> Tensor:
        return self._base.hidden(x, step)

    def features(self, hidden: Tensor) -> Tensor:
        return self._base.features(hidden)

    def rewrite(self, graph: Graph) -> Graph:
        tokens = graph.inputs["tokens"].shape[0]
        scales = ir.input(_INPUT, [tokens, len(self._usual)])

        @functools.cache
        def spread(columns: _Columns, rows: int | Dim) -> Tensor:
            owners, gains = zip(*columns, strict=True)
            own = scales if rows == tokens else ir.gather(scales, graph.inputs["rows"])
            if len(self._usual) > 1:
                own = ir.gather(own, ir.constant(owners), axis=1)
            return own * ir.constant(gains)

        @functools.cache
        def named(name: str) -> list[LowRank]:
            if (joined := self._joined.get(name)) is None:
                return []
            return [LowRank(joined.a, joined.b, functools.partial(spread, joined.columns))]

        def products(weight: Weight) -> list[LowRank]:
            return named(HEAD if weight.name == TABLE else weight.name)

        def lookups(weight: Weight) -> list[LowRank]:
            return named(TABLE) if weight.name == TABLE else []

        return adapt(graph, products, stacks=products, lookups=lookups)

    def inputs(self, chunks: Sequence[Chunk]) -> dict[str, Array]:
        scales = [chunk.sequence.conditions.scales or self._usual for chunk in chunks]
        return {_INPUT: np.array(scales, np.float32).repeat([c.count for c in chunks], axis=0)}


class _AdaptedDecoder(Adapted):
    _base: Network

    def logits(self, hidden: Tensor) -> Tensor:
        return self._base.logits(hidden)


def with_adapters(
    base: Encoder, step: Graph, adapters: Sequence[tuple[Adapter, float]]
) -> tuple[Adapted, Graph]:
    """Both the network and its `step`. A pair for a tensor that no step reads is let be."""
    network = (_AdaptedDecoder if isinstance(base, Network) else Adapted)(base, adapters)
    step = network.rewrite(step)
    read = {x.origin.name for x in step.constants if isinstance(x.origin, Weight)}
    for adapter, _ in adapters:
        for name in adapter.pairs:
            if name in read and f"{name}.lora_a" not in read:
                raise ModelError(
                    f"{adapter.path} adapts {name}, which is neither a linear layer nor {TABLE}. "
                    "Merge it into the model with `ferrule convert --lora`."
                )
    return network, step


def roster_of(network: Encoder) -> Roster:
    return network.roster if isinstance(network, Adapted) else Roster()


def _join(name: str, adapters: Sequence[Adapter]) -> _Joined:
    pairs = {id: x.pairs[name] for id, x in enumerate(adapters) if name in x.pairs}

    def joined(half: str, weights: Sequence[Weight], axis: int) -> Tensor:
        values = np.concatenate([weight.values() for weight in weights], axis)
        dtype = ir.F16 if all(weight.dtype is ir.F16 for weight in weights) else ir.F32
        data = dtype.encode(values)
        return ir.constant(Weight(f"{name}.lora_{half}", dtype, values.shape, data))

    return _Joined(
        joined("a", [pair.a for pair in pairs.values()], -1 if name == TABLE else -2),
        joined("b", [pair.b for pair in pairs.values()], -1),
        tuple((id, pair.scale) for id, pair in pairs.items() for _ in range(pair.b.shape[-1])),
    )
