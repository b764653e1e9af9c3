"""With `deterministic=True`, a row has the same bits in any batch and in a plan of any limit."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from ferrule import ir
from ferrule.conformance.case import Case, Unsupported, expect, seeded
from ferrule.conformance.draws import layer_stack, layer_weight, normal
from ferrule.conformance.paged_batch import PagedBatch, only
from ferrule.conformance.recurrences import Convolution, DeltaNet, Recurrence, Run
from ferrule.conformance.rig import Rig, as_bytes
from ferrule.conformance.target import Target
from ferrule.conformance.trial import Trial
from ferrule.engine.cache import STATES
from ferrule.errors import BackendError
from ferrule.ir import Array, DType, Graph
from ferrule.ir.dtypes import WEIGHT_TYPES, WRITABLE
from ferrule.ir.ops import fused
from ferrule.ir.ops.experts import SCORINGS
from ferrule.ir.ops.gates import ACTIVATIONS

_ROWS = 70
_BATCHES = {
    300: (np.arange(_ROWS), np.arange(_ROWS)[::-2], np.array([41])),
    16: (np.arange(29, 45), np.array([69, 3, 64]), np.array([0])),
    1: (np.array([0]), np.array([33]), np.array([64]), np.array([69])),
}
"""For each limit, the rows that are run together. The first batch gives the bits."""

_OTHER = Run(2, 7, 0, 0)
_CUTS = {
    300: ([Run(_ROWS, 0, 1, 1)],),
    16: (
        [_OTHER, Run(13, 0, 1, 1)],
        [Run(1, 13, 1, 2), Run(2, 14, 2, 3), _OTHER],
        [Run(16, 16, 3, 1)],
    ),
    1: ([Run(1, 32, 1, 1)], [Run(1, 33, 1, 2)]),
    299: ([_OTHER, Run(35, 34, 2, 3), Run(1, 69, 3, 1)],),
}
"""For each limit, its batches. One sequence is run whole, then again in pieces, beside another."""


def _rig(target: Target) -> Rig:
    try:
        return Rig(target, deterministic=True)
    except BackendError as error:
        if type(error) is BackendError:  # That is how a backend refuses an option.
            raise Unsupported(f"deterministic=True: {error}") from None
        raise


def _same_bits(
    target: Target,
    graph: Callable[[int], Graph],
    inputs: Callable[[Array], Mapping[str, Array]],
    pools: Mapping[str, Array],
) -> None:
    rig = _rig(target)
    graphs = {limit: graph(limit) for limit in _BATCHES}
    Trial([(graphs[300], inputs(np.arange(_ROWS)))], pools).run(rig)
    expected: dict[str, Array] = {}
    for limit, batches in _BATCHES.items():
        program = rig.compile(graphs[limit])
        for rows in batches:
            outputs = rig.run(program, inputs(rows))
            expected = expected or outputs
            for name, actual in outputs.items():
                expect(
                    actual.tobytes() == expected[name][rows].tobytes(),
                    f"{name} has other bits in a batch of {len(rows)} with a limit of {limit} than "
                    f"in a batch of {_ROWS} with a limit of 300.",
                )


def _by_rows(target: Target, width: int, build: Callable[[ir.Tensor], Graph]) -> None:
    x = normal(seeded("rows"), _ROWS, width)

    def graph(limit: int) -> Graph:
        return build(ir.input("x", (ir.Dim("tokens", limit), width)))

    _same_bits(target, graph, lambda rows: {"x": x[rows]}, {})


def products(dtype: DType, target: Target) -> None:
    rng = seeded(dtype.name)
    w, up = (ir.constant(layer_weight(rng, dtype, 37, 512)) for _ in range(2))
    gain = ir.constant(normal(rng, 512))

    def build(x: ir.Tensor) -> Graph:
        return Graph(
            {
                "matmul": ir.matmul(x, w),
                "norm_matmul": fused.norm_matmul(x, gain, w, eps=1e-5),
                "norm_glu": fused.norm_glu(x, gain, w, up, eps=1e-5),
                "matmul_add": fused.matmul_add(x, ir.narrow(x, start=0, stop=37), w),
            }
        )

    _by_rows(target, 512, build)


def rows(target: Target) -> None:
    gain = ir.constant(normal(seeded("gain"), 1031))

    def build(x: ir.Tensor) -> Graph:
        normed, total = ir.rms_norm(x, gain, eps=1e-5), ir.reduce_sum(x)
        results = {"rms_norm": normed, "reduce_sum": total}
        results |= {f"glu {name}": ir.glu(x, x, activation=name) for name in ACTIVATIONS}
        results["hadamard"] = ir.hadamard(ir.narrow(x, start=0, stop=256), size=128)
        logits = ir.narrow(x, start=0, stop=288)
        for scoring in SCORINGS:
            _, results[f"route {scoring}"] = ir.route.apply([logits], {"k": 8, "scoring": scoring})
        return Graph(results)

    _by_rows(target, 1031, build)


def experts(dtype: DType, target: Target) -> None:
    """Kernels group tokens by expert, so a token's neighbours change with the batch."""
    rng = seeded(dtype.name)
    w, up = (ir.constant(layer_stack(rng, dtype, 4, 37, 256)) for _ in range(2))
    given = {"x": normal(rng, _ROWS, 256), "each": normal(rng, _ROWS, 3, 256)}
    given["weights"] = normal(rng, _ROWS, 3)
    given["ids"] = rng.choice(4, (_ROWS, 3), p=[0.6, 0.3, 0.08, 0.02]).astype(np.int32)

    def graph(limit: int) -> Graph:
        tokens = ir.Dim("tokens", limit)
        x, each = ir.input("x", (tokens, 256)), ir.input("each", (tokens, 3, 256))
        ids, weights = ir.input("ids", (tokens, 3), ir.I32), ir.input("weights", (tokens, 3))
        return Graph(
            {
                "expert_matmul": ir.expert_matmul(x, ids, w),
                "expert_glu": fused.expert_glu(x, ids, w, up),
                "expert_sum": ir.expert_sum(each, ids, weights, w),
            }
        )

    _same_bits(target, graph, lambda rows: {name: x[rows] for name, x in given.items()}, {})


def recurrent(op: Recurrence, target: Target) -> None:
    """Nor may it matter where a sequence is cut into runs, which rules a chunked form out."""
    rig, rng = _rig(target), seeded("recurrent")
    tokens, pool = op.tokens(rng, _ROWS), op.pool(rng, 4)
    rig.replace_pool("pool", as_bytes(pool))
    rig.pool_extents[STATES.name] = len(pool)
    expected: Array | None = None
    states = []
    for limit, batches in _CUTS.items():
        program = rig.compile(op.graph(seeded("constants"), limit))
        for runs in batches:
            batch = Run.inputs(runs)
            at, own = batch["positions"], batch["targets"][batch["runs"]] != _OTHER.target
            y = rig.run(program, batch | {name: x[at] for name, x in tokens.items()})["y"]
            expected = y if expected is None else expected
            expect(
                y[own].tobytes() == expected[at[own]].tobytes(),
                f"Positions {at[own][0]} to {at[own][-1]} have other bits with a limit of {limit} "
                f"than in one run of {_ROWS} with a limit of 300.",
            )
        states.append(rig.read_pool("pool").reshape(len(pool), -1)[1].tobytes())
    expect(states[0] == states[-1], "The last state has other bits after a sequence in pieces.")


def attention(dtype: DType, window: int, sinks: tuple[float, ...], target: Target) -> None:
    spans = (600, 35), (34, 34), (129, 1)
    batch = PagedBatch(spans, 64, 64, dtype, dtype, 1, 2, page_size=32, window=window, sinks=sinks)
    inputs = batch.inputs()
    graph = partial(batch.graph_over_pools, inputs)
    _same_bits(target, graph, partial(only, inputs), batch.pools(inputs))


def _cases() -> Sequence[Case]:
    name, usual = "contract/deterministic", (ir.F32, ir.F16, ir.Q8_0, ir.Q4_K)
    return [
        Case(f"{name}/rows", rows),
        *(Case(f"{name}/products/{t}", partial(products, t), t in usual) for t in WEIGHT_TYPES),
        *(
            Case(
                f"{name}/attention/{t}-window{n}",
                partial(attention, t, n, ()),
                not n or t is ir.F16,
            )
            for t in WRITABLE
            for n in (0, 131)
        ),
        Case(f"{name}/sink_attention", partial(attention, ir.F16, 131, (1, 5))),
        *(
            Case(f"{name}/experts/{t}", partial(experts, t), t in (ir.F16, ir.Q4_K))
            for t in WEIGHT_TYPES
        ),
        Case(f"{name}/causal_conv", partial(recurrent, Convolution(67, 4))),
        Case(f"{name}/delta_net/2x64x32", partial(recurrent, DeltaNet(2, 64, 32))),
        Case(f"{name}/delta_net/1x128x128", partial(recurrent, DeltaNet(1, 128, 128)), False),
    ]


CASES = _cases()
