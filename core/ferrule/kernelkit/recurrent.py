"""The rules for the ops that carry a state along runs of tokens."""

from __future__ import annotations

from ferrule.ir import Node
from ferrule.kernelkit.kernel import PORTABLE, read_defines
from ferrule.kernelkit.launch import Size
from ferrule.kernelkit.lowering import Argument, Lowering


def lower_causal_conv(kit: Lowering, node: Node) -> None:
    (pool, *_, x, w), (_, y) = node.inputs, node.outputs
    shape = {"channels": x.width, "taps": w.width}
    kit.each("causal_conv", Size.of(*x.shape), pool=pool, x=x, w=w, y=y, **shape, **_runs(node))


def lower_delta_net(kit: Lowering, node: Node) -> None:
    (pool, *_, targets, q, k, v, alpha, beta, rate, bias), (_, y) = node.inputs, node.outputs
    number, heads = read_defines(PORTABLE / "delta_net.c"), q.type.bounds[1]
    lanes = 1 << ((q.width - 1) // number["STATE_ROWS"]).bit_length()
    count, teams = Size.of(*alpha.shape), kit.threads // lanes
    words = number["RECORD_HEAD"] + 2 * lanes * number["STATE_ROWS"]
    both = _runs(node) | {"heads": heads, "key_width": q.width, "lanes": lanes}
    both["records"] = kit.scratch(4 * words * count.limit)
    gates = {"alpha": alpha, "beta": beta, "rate": rate, "bias": bias, "eps": node.attrs["eps"]}
    kit.launch("delta_records", count.tiles(teams), q=q, k=k, count=count, **gates, **both)
    groups = Size.of(targets.shape[0], heads, -(-v.width // teams))
    kit.launch("delta_net", groups, pool=pool, v=v, y=y, value_width=v.width, **both)


def _runs(node: Node) -> dict[str, Argument]:
    """What `READ_RUNS` in `runs.h` takes."""
    pool, runs, positions, sources, targets = node.inputs[:5]
    return {
        "runs": runs,
        "positions": positions,
        "sources": sources,
        "targets": targets,
        "tokens": Size.of(runs.shape[0]),
        "run_count": Size.of(sources.shape[0]),
        "slots": Size.of(pool.shape[0]),
    }
