"""Carries out a plan: threads encode a few megabytes each, and the results are written in order."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from gguf import GGMLQuantizationType as Type

from ferrule import system
from ferrule.convert.encoders import encode
from ferrule.convert.plan import Plan
from ferrule.convert.scales import HALF_MAX
from ferrule.errors import ModelError
from ferrule.ir.dtypes import Array
from ferrule.weights.gguf_writer import write_gguf
from ferrule.weights.pieces import Piece
from ferrule.weights.progress import Bar, HiddenBar

_LIMITS = {Type.F32: float(np.finfo(np.float32).max), Type.BF16: float.fromhex("0x1.fep127")}
"""Every other type holds its values, or their scales and minimums, in float16."""


def write(plan: Plan, *, threads: int | None, progress: bool) -> int:
    """Returns the file's size."""
    entries = [(o.tensor.name, o.tensor.shape, int(o.kind)) for o in plan.outputs]
    total = sum(output.nbytes for output in plan.outputs)
    bar_class, label = Bar if progress else HiddenBar, f"Converting to {plan.mix.name.upper()}"
    with (
        bar_class(desc=label, total=total, unit="B", unit_scale=True) as bar,
        contextlib.closing(_pieces(plan, threads or system.cores())) as pieces,
    ):
        return write_gguf(plan.path, plan.metadata, entries, bar.counting(pieces))


def _pieces(plan: Plan, threads: int) -> Generator[bytes]:
    """Only a few parts are under way at once, which is what bounds the memory."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[bytes]] = deque()
    try:
        for output in plan.outputs:
            what = f"{plan.source}: tensor {output.tensor.name}"
            for part in output.tensor.parts():
                pending.append(pool.submit(_convert, what, part, output.kind))
                while len(pending) > 2 * threads:
                    yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _convert(what: str, part: Piece, kind: Type) -> bytes:
    with np.errstate(all="ignore"):  # A damaged scale is reported below.
        data = part.data(part.dtype)
        values = part.dtype.decode(data, [part.size])
    _check(what, values, kind)
    converted = (data if part.dtype.gguf_id == kind else encode(values, kind)).tobytes()
    part.evict()
    return converted


def _check(what: str, values: Array, kind: Type) -> None:
    peak = max(float(values.max()), -float(values.min()))
    if not math.isfinite(peak):
        raise ModelError(f"{what} holds NaN or infinity, so the model is damaged.")
    if kind != Type.I32 and peak > _LIMITS.get(kind, HALF_MAX):
        advice = "" if kind == Type.BF16 else " Use --type bf16."
        raise ModelError(
            f"{what} holds a value of size {peak:.3g}, too large for {kind.name}.{advice}"
        )
