"""An open CPU: a thread pool, one tier's kernels, and the weights repacked for them."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np

from ferrule.ir import Array, Node, Weight
from ferrule.ir.dtypes import BY_NAME
from ferrule.plugin import (
    BackendError,
    Buffer,
    InputError,
    KernelTime,
    OutOfMemoryError,
    Peaks,
    Program,
)
from ferrule_cpu import _native, peaks, system
from ferrule_cpu.lowering import FORMATS, KERNELS, Lowering, Resident, run_once, words
from ferrule_cpu.memory import HostBuffer, WeightHeap

_PANEL_ROWS = 32
_PACK_BYTES = 16 << 20
_TYPES = {BY_NAME[name] for name in FORMATS}


class CpuExecutable:
    def __init__(self, program: Program, lowering: Lowering, pool: _native.Pool) -> None:
        self._program = program  # It holds the weights, of which an executor has only addresses.
        self._lowering = lowering
        self._executor = self._lowering.lower(program.graph.nodes)
        self._pool = pool

    def run(self, buffers: Sequence[Buffer], extents: Sequence[int]) -> None:
        addresses = [buffer.address for buffer in cast("Sequence[HostBuffer]", buffers)]
        try:
            self._executor.run(self._pool, addresses, extents)
        except (IndexError, MemoryError) as error:
            raise _typed(error) from None

    def profile(self, buffers: Sequence[Buffer], extents: Sequence[int]) -> list[KernelTime]:
        """Runs a node at a time, so that `run` pays nothing for a clock. A loop is one kernel."""
        addresses = [buffer.address for buffer in cast("Sequence[HostBuffer]", buffers)]
        executors = self._kernels.values()
        marks = [time.perf_counter()]
        try:
            for executor in executors:
                executor.run(self._pool, addresses, extents)
                marks.append(time.perf_counter())
        except (IndexError, MemoryError) as error:
            raise _typed(error) from None
        return [
            KernelTime(node.op.name, node, start - marks[0], stop - start)
            for node, (start, stop) in zip(self._kernels, itertools.pairwise(marks), strict=True)
        ]

    @cached_property
    def _kernels(self) -> dict[Node, _native.Executor]:
        lowering, nodes = self._lowering, self._program.graph.nodes
        return {node: lowering.lower([node]) for node in nodes if not lowering.is_free(node)}


def _typed(error: IndexError | MemoryError) -> Exception:
    if isinstance(error, IndexError):
        return InputError(f"An index is out of range: {error}.")
    return OutOfMemoryError("Cannot allocate the kernels' scratch space.")


def _ranks(grid: Array) -> Array:
    """A byte for each value of the grid, four to a word: its place among the distinct ones."""
    return np.searchsorted(np.unique(grid), grid).astype(np.uint8).ravel().view(np.int32)


class CpuDevice:
    def __init__(
        self, library: Path, threads: int, packing_limit: int, deterministic: bool = False
    ) -> None:
        """Weights past `packing_limit` bytes stay in their file, and are repacked at each use:
        slower, but with the same results, and the system can page them out."""
        try:
            self._library = _native.Library(str(library))
            self._pool = _native.Pool(threads)
        except RuntimeError as error:
            raise BackendError(
                f"Cannot start the CPU backend ({threads} threads): {error}."
            ) from None
        self._heap = WeightHeap()
        self._packing_limit = packing_limit
        self._deterministic = deterministic

    def declines(self, node: Node) -> str | None:
        honoured = KERNELS.get(node.op.name)
        if honoured is None:
            return "there is no kernel for it"
        for name in node.attrs:
            if name not in honoured:
                return f"its attribute {name} is not implemented"
        for tensor in node.inputs:
            if tensor.dtype not in _TYPES:
                return f"the type {tensor.dtype} is not implemented"
        return None

    def free_memory(self) -> int:
        return system.free_bytes()

    def peaks(self) -> Peaks:
        return peaks.measure(self._library, self._pool)

    def allocate(self, nbytes: int) -> HostBuffer:
        return HostBuffer(nbytes)

    def upload(self, weight: Weight, matrix: bool) -> Resident:
        if weight.dtype.grid is not None:
            grid = _ranks(weight.dtype.grid)
            run_once(self._library, self._pool, "set_grid", [], words(grid), weight.dtype.gguf_id)
        if matrix and self._heap.used + weight.nbytes <= self._packing_limit:
            return self._pack(weight)
        if not matrix and weight.nbytes < _PACK_BYTES:
            # A gain is read every step; in the file it would also hold its neighbours in memory.
            copy = self._heap.take(weight.nbytes)
            copy[:] = weight.data
            weight.evict()
            return Resident(copy)
        return Resident(weight.data)

    def _pack(self, weight: Weight) -> Resident:
        """Works in slices, giving back the file's pages, so that there are never two copies."""
        rows, stacked = weight.shape[-2], len(weight.shape) > 2
        count = weight.shape[0] if stacked else 1
        row_bytes = weight.nbytes // count // rows
        room = self._heap.take(count * (rows + -rows % _PANEL_ROWS) * row_bytes)
        packed = Resident(room, packed=True)
        whole = packed.argument(weight)
        stride = max(1, _PACK_BYTES // row_bytes // _PANEL_ROWS) * _PANEL_ROWS
        for index, first in itertools.product(range(count), range(0, rows, stride)):
            matrix = weight.part(0, index, index + 1) if stacked else weight
            part = matrix.part(len(weight.shape) - 2, first, min(first + stride, rows))
            stored = Resident(part.data)  # It may be a copy, of which an argument has the address.
            run_once(
                self._library, self._pool, "pack", [stored.argument(part)], whole, index, first
            )
            part.evict()
        return packed

    def compile(self, program: Program) -> CpuExecutable:
        lowering = Lowering(program, self._library, self._deterministic)
        return CpuExecutable(program, lowering, self._pool)

    def close(self) -> None:
        self._pool.close()
        self._heap = WeightHeap()
