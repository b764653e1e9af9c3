"""The rule for the gradient of the delta rule."""

from __future__ import annotations

from ferrule.ir import Node
from ferrule.kernelkit.kernel import PORTABLE, read_defines
from ferrule.kernelkit.launch import Size
from ferrule.kernelkit.lowering import Argument, Lowering
from ferrule.kernelkit.stream import FEWEST_THREADS


def _own_cells() -> int:
    return read_defines(PORTABLE / "delta_gradient.c")["OWN_CELLS"]


def declines_delta_gradient(node: Node) -> str | None:
    """A column or a row of the state must fit the registers of any device's work group."""
    most = FEWEST_THREADS * _own_cells()
    wide = any(x.width > most for x in node.outputs[:3])
    return f"a head is more than {most} wide" if wide else None


def lower_delta_gradient(kit: Lowering, node: Node) -> None:
    (dy, _, positions, q, k, v, decay, strength) = node.inputs
    (dq, dk, dv, dlog, dstrength), heads = node.outputs, q.type.bounds[1]
    changes, terms = kit.scratch(2 * v.type.nbytes), kit.scratch(2 * k.type.nbytes)
    every: dict[str, Argument] = {"q": q, "strength": strength, "changes": changes}
    every |= {"key_width": k.width, "value_width": v.width}

    def walk(kernel: str, lines: int, length: int, **own: Argument) -> None:
        lanes = 1 << ((length - 1) // _own_cells()).bit_length()
        groups = Size(2 * heads * -(-lines * lanes // kit.threads))
        own |= {"dy": dy, "positions": positions, "k": k, "decay": decay, "heads": heads}
        kit.launch(kernel, groups, lanes=lanes, tokens=Size.of(q.shape[0]), **own, **every)

    walk("delta_by_columns", v.width, k.width, v=v)
    walk("delta_by_rows", k.width, v.width, terms=terms, dq=dq)
    count, steps = Size.of(*decay.shape), kit.scratch(decay.type.nbytes)
    every |= {"v": v, "terms": terms, "dq": dq, "dk": dk, "dv": dv, "dstrength": dstrength}
    teams = count.tiles(kit.threads // FEWEST_THREADS)
    kit.launch("delta_finish", teams, steps=steps, lanes=FEWEST_THREADS, count=count, **every)
    kit.each("delta_decays", count, positions=positions, steps=steps, dlog=dlog, heads=heads)
