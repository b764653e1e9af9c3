"""With `deterministic=True`, a row has the same bits in any batch and in a plan of any limit."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from ferrule import ir
from ferrule.conformance.case import Case, Unsupported, expect, seeded
from ferrule.conformance.draws import layer_weight, normal
from ferrule.conformance.paged_batch import PagedBatch, only
from ferrule.conformance.rig import Rig
from ferrule.conformance.target import Target
from ferrule.conformance.trial import Trial
from ferrule.errors import BackendError
from ferrule.ir import Array, DType, Graph
from ferrule.ir.dtypes import WEIGHT_TYPES, WRITABLE
from ferrule.ir.ops import fused

_ROWS = 70
_BATCHES = {
    300: (np.arange(_ROWS), np.arange(_ROWS)[::-2], np.array([41])),
    16: (np.arange(29, 45), np.array([69, 3, 64]), np.array([0])),
    1: (np.array([0]), np.array([33]), np.array([64]), np.array([69])),
}
"""For each limit, the rows that are run together. The first batch gives the bits."""


def _same_bits(
    target: Target,
    graph: Callable[[int], Graph],
    inputs: Callable[[Array], Mapping[str, Array]],
    pools: Mapping[str, Array],
) -> None:
    try:
        rig = Rig(target, deterministic=True)
    except BackendError as error:
        if type(error) is BackendError:  # That is how a backend refuses an option.
            raise Unsupported(f"deterministic=True: {error}") from None
        raise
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
        return Graph({"rms_norm": normed, "reduce_sum": total, "glu": ir.glu(x, x)})

    _by_rows(target, 1031, build)


def attention(dtype: DType, window: int, target: Target) -> None:
    spans = (600, 35), (34, 34), (129, 1)
    batch = PagedBatch(spans, 64, 64, dtype, dtype, 1, 2, page_size=32, window=window)
    inputs = batch.inputs()
    graph = partial(batch.graph_over_pools, inputs)
    _same_bits(target, graph, partial(only, inputs), batch.pools(inputs))


def _cases() -> Sequence[Case]:
    name, usual = "contract/deterministic", (ir.F32, ir.F16, ir.Q8_0, ir.Q4_K)
    return [
        Case(f"{name}/rows", rows),
        *(Case(f"{name}/products/{t}", partial(products, t), t in usual) for t in WEIGHT_TYPES),
        *(
            Case(f"{name}/attention/{t}-window{n}", partial(attention, t, n), not n or t is ir.F16)
            for t in WRITABLE
            for n in (0, 131)
        ),
    ]


CASES = _cases()
