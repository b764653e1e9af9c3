"""Writes kernels out as CUDA C++, with the names and parameters that the host launches them by.

An entry takes the table of extents, and then each of its kernel's fields that is neither `Shared`
nor fixed by its variant.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ferrule.kernelkit import Kernel, Launch, foundation, portable_kernels, read_kernels
from ferrule.kernelkit.variants import Entry, Variant, entry_for
from ferrule_cuda.variants import VARIANTS

KERNELS = Path(__file__).with_name("kernels")
PORTABLE_THREADS = 128

_PORTABLE_UNIT = "portable"


@dataclass(frozen=True)
class Unit:
    """What is compiled, shipped and loaded as one."""

    text: str
    entries: tuple[str, ...]


@functools.cache
def tuned(name: str) -> Kernel:
    return read_kernels(KERNELS / f"{name}.cu")[name]


@functools.cache
def entries() -> dict[str, list[Entry]]:
    """By unit: one for the portable kernels, and one for each hot kernel."""
    portable = [Entry(x, Variant(PORTABLE_THREADS, {})) for x in portable_kernels().values()]
    hot = {name: [Entry(tuned(name), x) for x in variants] for name, variants in VARIANTS.items()}
    return {_PORTABLE_UNIT: portable} | hot


def units() -> dict[str, Unit]:
    return {
        name: Unit(
            "\n".join(['#include "ptx.cuh"', *(line for x in some for line in _lines(x)), ""]),
            tuple(entry.name for entry in some),
        )
        for name, some in entries().items()
    }


def locate(launch: Launch) -> tuple[str, Entry]:
    """The unit and the entry that run it."""
    unit = launch.kernel.name if launch.kernel.name in VARIANTS else _PORTABLE_UNIT
    return unit, entry_for(launch, entries()[unit])


def _lines(entry: Entry) -> Iterator[str]:
    kernel, variant = entry.kernel, entry.variant
    fields = [kernel.fields[place] for place in entry.passed]
    parameters = ", ".join(["In extents", *(f"{x.kind} {x.name}" for x in fields)])
    yield f"namespace in_{entry.name} {{"
    for name, value in {"THREADS": variant.threads, **variant.constants}.items():
        yield f"constexpr unsigned {name} = {value}u;"
    yield (KERNELS / "dialect.cuh").read_text(encoding="utf-8")
    yield foundation()
    yield kernel.preamble
    bounds = f"__launch_bounds__({variant.threads}, {variant.min_blocks})"
    yield f'extern "C" __global__ void {bounds} {entry.name}({parameters}) {{'
    words = variant.threads * kernel.shared_depth
    yield from (f"__shared__ uint {x.name}[{words}];" for x in kernel.fields if x.kind == "Shared")
    yield f"{kernel.prologue}{kernel.body}}}"
    yield "}"
