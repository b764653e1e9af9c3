"""Times a model, given a device, its path, the tokens to prefill and to decode, and the runs."""

import math
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ferrule import ir, runtime
from ferrule.engine.footprint import footprint
from ferrule.engine.options import LoadOptions
from ferrule.scheduler.trace import Trace
from ferrule.weights import open_checkpoint
from scripts.gpu_check.jobs.model import probe
from scripts.gpu_check.processes import emit

_KERNELS_SHOWN = 10
_TRACED_STEPS = 4


def measure(device: str, path: Path, prompt: int, decoded: int, runs: int) -> None:
    """What matters most comes first, in case the time runs out."""
    rng = np.random.default_rng(0)

    def generate(given: int, new: int) -> runtime.Stats:
        ids = rng.integers(model.info.vocabulary, size=given).tolist()  # No run can reuse a cache.
        return model.generate(ids, max_tokens=new, temperature=0, ignore_eos=True).stats

    def spread(rate: Callable[[], float]) -> tuple[float, float, float]:
        _, *rates = (rate() for _ in range(1 + runs))
        return min(rates), statistics.median(rates), max(rates)

    emit(bytes_per_token=footprint(open_checkpoint(path), LoadOptions()).weights_per_token)
    with runtime.load(path, device, strict=True) as model:
        if (reference := path.with_suffix(".npy")).exists():
            emit(error=worst_error(probe(model), np.load(reference)))
        # The first token is part of the prompt's time, so one more is asked for.
        emit(decode=spread(lambda: decoded / generate(1, decoded + 1).decode_seconds))
        emit(prefill=spread(lambda: prompt / generate(prompt, 1).prompt_seconds))
        for step, given, steps in (("decode", 1, _TRACED_STEPS), ("prefill", prompt, 1)):
            for _ in range(2):  # The first trace also makes the driver's timers.
                trace = model._engine.scheduler.trace = Trace()
                generate(given, steps)
            emit(**{f"{step} step": slowest(trace, steps)})


def worst_error(logits: ir.Array, expected: ir.Array) -> float:
    """Of any row, as a share of that row's norm. NaN if there is one anywhere."""
    return float(
        np.max(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1))
    )


def slowest(trace: Trace, steps: int) -> list[dict[str, Any]]:
    """Launches of one kernel on like matrices go together. Sums are for one step."""
    spans = [span for span in trace.spans if span.node and span.seconds > 0]
    total, groups = sum(span.seconds for span in spans), dict[tuple[str, str], dict[str, Any]]()
    longest = {span.node: span.name for span in sorted(spans, key=lambda span: span.seconds)}
    for span in spans:
        assert span.node
        # Of a node's several kernels, the longest is taken to be the one that reads its matrices.
        reads = span.node.op.name != "gather" and longest[span.node] == span.name
        origins = (tensor.origin for tensor in span.node.inputs if reads)
        matrices = [w for w in origins if isinstance(w, ir.Weight) and len(w.shape) > 1]
        name = f"{span.name} ({span.node.op.name})"
        weights = ", ".join(f"{w.dtype} {'x'.join(map(str, w.shape))}" for w in matrices)
        start = {"name": name, "weights": weights, "calls": 0, "seconds": 0, "bytes": 0, "share": 0}
        group = groups.setdefault((name, weights), start)
        group["calls"] += 1 / steps
        group["seconds"] += span.seconds / steps
        group["bytes"] += sum(_bytes_read(span.node, w) for w in matrices) / steps
        group["share"] += span.seconds / total
    return sorted(groups.values(), key=lambda group: -group["seconds"])[:_KERNELS_SHOWN]


def _bytes_read(node: ir.Node, w: ir.Weight) -> int:
    """Of a stack, as many experts as the plan's tokens can choose."""
    if len(w.shape) == 2:
        return w.nbytes
    return w.nbytes // w.shape[0] * min(math.prod(node.inputs[1].type.bounds), w.shape[0])


if __name__ == "__main__":
    measure(sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:]))
