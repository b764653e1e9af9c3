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
from ferrule.plugin import BackendError
from ferrule_cuda.variants import VARIANTS, Variant

KERNELS = Path(__file__).with_name("kernels")
PORTABLE_THREADS = 128

_PORTABLE_UNIT = "portable"


@dataclass(frozen=True, eq=False)
class Entry:
    """One variant of one kernel."""

    unit: str
    kernel: Kernel
    variant: Variant

    @functools.cached_property
    def name(self) -> str:
        fixed = (f"_{name}{value}" for name, value in self.variant.constants.items())
        return f"{self.kernel.name}_{self.variant.threads}{''.join(fixed)}"

    @functools.cached_property
    def passed(self) -> tuple[int, ...]:
        """The places, among the kernel's fields, of those that follow the extents."""
        return tuple(
            place
            for place, field in enumerate(self.kernel.fields)
            if field.kind != "Shared" and field.name not in self.variant.constants
        )

    def lines(self) -> Iterator[str]:
        kernel, variant = self.kernel, self.variant
        fields = [kernel.fields[place] for place in self.passed]
        parameters = ", ".join(["In extents", *(f"{x.kind} {x.name}" for x in fields)])
        yield f"namespace in_{self.name} {{"
        for name, value in {"THREADS": variant.threads, **variant.constants}.items():
            yield f"constexpr unsigned {name} = {value}u;"
        yield (KERNELS / "dialect.cuh").read_text(encoding="utf-8")
        yield foundation()
        yield kernel.preamble
        bounds = f"__launch_bounds__({variant.threads}, {variant.min_blocks})"
        yield f'extern "C" __global__ void {bounds} {self.name}({parameters}) {{'
        yield from (
            f"__shared__ uint {x.name}[THREADS];" for x in kernel.fields if x.kind == "Shared"
        )
        yield f"{kernel.prologue}{kernel.body}}}"
        yield "}"


@dataclass(frozen=True)
class Unit:
    """What is compiled, shipped and loaded as one."""

    text: str
    entries: tuple[str, ...]


@functools.cache
def tuned(name: str) -> Kernel:
    return read_kernels(KERNELS / f"{name}.cu")[name]


def units() -> dict[str, Unit]:
    """One for the portable kernels, and one for each hot kernel."""
    portable = [entry for kernel in portable_kernels().values() for entry in _entries(kernel)]
    grouped = {_PORTABLE_UNIT: portable} | {name: _entries(tuned(name)) for name in VARIANTS}
    return {
        name: Unit(
            "\n".join(['#include "ptx.cuh"', *(line for x in entries for line in x.lines()), ""]),
            tuple(entry.name for entry in entries),
        )
        for name, entries in grouped.items()
    }


def entry_for(launch: Launch) -> Entry:
    """Of the variants that fit, the one that fixes the most."""
    kernel = launch.kernel
    pairs = zip(kernel.fields, launch.arguments, strict=True)
    constants = {field.name: value for field, value in pairs if field.kind == "Constant"}
    fitting = [
        entry
        for entry in _entries(kernel)
        if entry.variant.threads == launch.threads
        and entry.variant.constants.items() <= constants.items()
    ]
    if not fitting:
        raise BackendError(
            f"The CUDA kernel {kernel.name} has no variant for {launch.threads} threads and "
            f"{constants}. This is a fault in Ferrule's rules for it."
        )
    return max(fitting, key=lambda entry: len(entry.variant.constants))


@functools.cache
def _entries(kernel: Kernel) -> list[Entry]:
    if portable_kernels().get(kernel.name) is kernel:
        return [Entry(_PORTABLE_UNIT, kernel, Variant(PORTABLE_THREADS, {}))]
    known = {field.name for field in kernel.fields if field.kind == "Constant"}
    variants = VARIANTS.get(kernel.name, ())
    if unknown := {name for variant in variants for name in variant.constants} - known:
        raise BackendError(f"Kernel {kernel.name} has no Constant {', '.join(sorted(unknown))}.")
    return [Entry(kernel.name, kernel, variant) for variant in variants]
