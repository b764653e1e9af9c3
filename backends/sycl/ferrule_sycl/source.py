"""Writes every kernel out as one file of SYCL C++, so that SYCL's headers are read only once.

An entry takes the table of extents, and then each of its kernel's fields but the `Constant`s. Those
are specialization constants, and so is the size of a work group.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from pathlib import Path

from ferrule.kernelkit import Kernel, foundation, portable_kernels, read_defines, read_kernels

KERNELS = Path(__file__).with_name("kernels")


@functools.cache
def kernels() -> dict[str, Kernel]:
    found = dict(portable_kernels())
    for path in sorted(KERNELS.glob("*.cpp")):
        found |= read_kernels(path)
    return found


def number(file: str, define: str) -> int:
    return read_defines(KERNELS / file)[define]


def entry_name(kernel: str) -> str:
    """As it is in the SPIR-V."""
    return f"__sycl_kernel_ferrule_{kernel}"


def constant_names(kernel: Kernel) -> list[str]:
    """In the order of their ids."""
    return ["THREADS", *(field.name for field in kernel.fields if field.kind == "Constant")]


def whole_source() -> str:
    entries = (line for kernel in kernels().values() for line in _lines(kernel))
    return "\n".join([(KERNELS / "prelude.hpp").read_text(encoding="utf-8"), *entries, ""])


def _lines(kernel: Kernel) -> Iterator[str]:
    name, constants = kernel.name, constant_names(kernel)
    passed = [("In", "extents"), *((x.kind, x.name) for x in kernel.fields if x.kind != "Constant")]
    yield f'#line 1 "{name}"'
    yield from (f"#define {constant} SPECIALIZED({id})" for id, constant in enumerate(constants))
    yield f"namespace in_{name} {{"
    yield (KERNELS / "dialect.hpp").read_text(encoding="utf-8")
    yield foundation()
    yield kernel.preamble
    yield f"FUNCTION void run({', '.join(f'{kind} {field}' for kind, field in passed)}) {{"
    yield f"{kernel.prologue}{kernel.body}}}"
    yield "}"
    parameters = (f"{'LocalMemory' if kind == 'Shared' else kind} {x}" for kind, x in passed)
    arguments = (f"Shared(&{x}[0])" if kind == "Shared" else x for kind, x in passed)
    yield f"ENTRY void ferrule_{name}({', '.join(parameters)}) {{"
    yield f"  in_{name}::run({', '.join(arguments)});"
    yield "}"
    macros = re.findall(r"^#define (\w+)", kernel.preamble, re.MULTILINE)
    yield from (f"#undef {macro}" for macro in (*constants, *macros))
