"""Writes one form of a kernel out as a whole OpenCL program.

An entry takes the table of extents, and then each field that is neither `Shared` nor fixed. An `In`
or an `Out` is a buffer and an offset in units of `ALIGNMENT` bytes.
"""

from __future__ import annotations

import functools
import hashlib
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ferrule.kernelkit import (
    Kernel,
    Launch,
    foundation,
    portable_kernels,
    read_defines,
    read_kernels,
)
from ferrule.kernelkit.variants import Entry, Variant
from ferrule.plugin import ALIGNMENT
from ferrule_opencl.features import Features

KERNELS = Path(__file__).with_name("kernels")


@dataclass(frozen=True)
class Source:
    entry: Entry
    language: str
    text: str
    arguments: int

    @functools.cached_property
    def name(self) -> str:
        """It changes with the text, so a binary of this name has the entry that the host binds."""
        return f"{self.entry.name}-{hashlib.sha256(self.text.encode()).hexdigest()[:12]}"


@functools.cache
def tuned(name: str) -> Kernel:
    return read_kernels(KERNELS / f"{name}.cl")[name]


def number(file: str, define: str) -> int:
    """One of a file's own `#define`s."""
    return read_defines(KERNELS / file)[define]


def source_for(launch: Launch, features: Features) -> Source:
    """A hot kernel is built for each set of constants. A portable one is built once."""
    kernel = launch.kernel
    constants = {} if portable_kernels().get(kernel.name) is kernel else launch.constants
    subgroups = features.subgroups and "#if SUBGROUPS" in kernel.preamble
    language = features.language if subgroups or "dot_4x8packed" in kernel.preamble else "1.2"
    return _source(kernel, launch.threads, tuple(constants.items()), subgroups, language)


@functools.cache
def _source(
    kernel: Kernel,
    threads: int,
    constants: tuple[tuple[str, int], ...],
    subgroups: bool,
    language: str,
) -> Source:
    entry = Entry(kernel, Variant(threads, dict(constants)))
    parameters = list(_parameters(entry))
    formats = (value for name, value in constants if name.endswith("_format"))
    defines = {"THREADS": threads, "SUBGROUPS": int(subgroups), **entry.variant.constants}
    defines["FORMATS"] = functools.reduce(operator.or_, formats, 0)
    lines = [
        f"// Build with -cl-std=CL{language}",
        *(f"#define {name} {value}u" for name, value in defines.items()),
        (KERNELS / "dialect.h").read_text(encoding="utf-8"),
        foundation(),
        kernel.preamble,
        f"__kernel __attribute__((reqd_work_group_size({threads}, 1, 1)))",
        f"void run_{kernel.name}({', '.join(parameters)}) {{",
        *_locals(kernel),
        kernel.prologue + kernel.body + _ending(kernel),
    ]
    return Source(entry, language, "\n".join(lines), len(parameters))


def _parameters(entry: Entry) -> Iterator[str]:
    yield "In restrict extents"
    for field in (entry.kernel.fields[place] for place in entry.passed):
        if field.kind in ("In", "Out"):
            # No kernel writes what it reads as an In, so loads may be moved ahead of stores.
            yield f"{field.kind} {'restrict ' * (field.kind == 'In')}{field.name}_buffer"
            yield f"uint {field.name}_offset"
        else:
            yield f"{field.kind} {field.name}"


def _locals(kernel: Kernel) -> Iterator[str]:
    for field in kernel.fields:
        kind, name = field.kind, field.name
        if kind == "Shared":
            yield f"__local uint {name}[THREADS * {kernel.shared_depth}u];"
        elif kind in ("In", "Out"):
            yield f"{kind} {name} = {name}_buffer + (size_t){name}_offset * {ALIGNMENT // 4}u;"


def _ending(kernel: Kernel) -> str:
    """After an early return and a barrier, PoCL 3.1 takes a branch to the kernel's end to go one
    way in the whole work group. With a last barrier, no branch that divides threads leads there."""
    returns = "return;" in kernel.body
    waits = "sync()" in kernel.body or any(field.kind == "Shared" for field in kernel.fields)
    return "sync();\n}\n" if returns and waits else "}\n"
