"""The graph that differentiation builds for each op, run on the device as a whole."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from numpy.random import Generator

from ferrule.compiler.differentiate import gradients
from ferrule.conformance.case import Family
from ferrule.conformance.differentiable import LENGTHS, USES, Probe
from ferrule.conformance.trial import Trial
from ferrule.ir import Graph


def backward(name: str, rng: Generator, recomputed: bool) -> Trial:
    """The op's result is squared, so that the backward pass needs it."""
    probe = Probe(rng)
    y = USES[name](probe)
    squares = y * y
    found = dict(
        gradients({squares: probe.floats(*y.shape)}, probe.wanted, () if recomputed else None)
    )
    results = squares, *(found[x] for x in probe.wanted)
    # A decomposition may drop an update that the graph does not give back.
    updates = [node.outputs[0] for node in Graph({}, results).nodes if node.op.updates]
    trial = probe.trial(*results, *updates[-1:], lengths=LENGTHS)
    return replace(trial, whole=True)


FAMILIES = [
    Family(f"gradient/{name}", partial(backward, name), {"recomputed": (False, True)})
    for name in USES
]
