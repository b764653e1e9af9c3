"""Reads a kernel's source. Its signature is the one description that host and device both use."""

from __future__ import annotations

import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ferrule.errors import BackendError

PORTABLE = Path(__file__).with_name("kernels")

_KERNEL = re.compile(r"^KERNEL (\w+)\(([^)]*)\) \{\n(.*?)^\}$\n?", re.MULTILINE | re.DOTALL)
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)
_DEFINE = re.compile(r"^#define (\w+) (\d+)u\b", re.MULTILINE)

# The fields that carry each compound parameter, and the statement that puts it together again.
_COMPOUNDS = {
    "Size": (
        {"_dim": "uint", "_scale": "uint"},
        "uint {0} = extent({0}_dim) * {0}_scale;",
    ),
    "Values": (
        {"_words": "In", "_format": "Constant", "_groups": "uint"},
        "Values {0} = make_values({0}_words, {0}_format, {0}_groups);",
    ),
}
_SIMPLE = ("In", "Out", "Fault", "Shared", "Constant", "uint", "float")


@dataclass(frozen=True)
class Parameter:
    kind: str
    name: str


@dataclass(frozen=True, eq=False)
class Kernel:
    """A dialect compiles `preamble`, then an entry point that takes `fields` and runs `prologue`
    and `body`. All of it may use `foundation()`."""

    name: str
    parameters: tuple[Parameter, ...]
    preamble: str
    body: str

    @functools.cached_property
    def fields(self) -> tuple[Parameter, ...]:
        """The parameters, with each `Size` and `Values` taken apart."""
        fields: list[Parameter] = []
        for parameter in self.parameters:
            parts, _ = _COMPOUNDS.get(parameter.kind, ({"": parameter.kind}, ""))
            fields += (Parameter(kind, parameter.name + end) for end, kind in parts.items())
        return tuple(fields)

    @functools.cached_property
    def shared_depth(self) -> int:
        """The words that its `Shared` has for each thread."""
        return int(dict(_DEFINE.findall(self.preamble)).get("SHARED_DEPTH", 1))

    @property
    def prologue(self) -> str:
        compounds = (parameter for parameter in self.parameters if parameter.kind in _COMPOUNDS)
        return "".join(_COMPOUNDS[each.kind][1].format(each.name) + "\n" for each in compounds)


_read: dict[Path, dict[str, Kernel]] = {}
"""Kernels are told apart by identity, so threads that read a file at once must agree on them."""


def read_kernels(path: str | os.PathLike[str]) -> dict[str, Kernel]:
    """A file's kernels by name. It may include its neighbours and the portable headers."""
    path = Path(path)
    if path in _read:
        return _read[path]
    text = path.read_text(encoding="utf-8")
    if len(_KERNEL.findall(text)) != len(re.findall(r"(?m)^\s*KERNEL\b", text)):
        raise BackendError(
            f"A kernel in {path.name} cannot be read. Start a line with `KERNEL name(...) {{`, "
            "put its body on the lines below, and end it with a line that has only `}`."
        )
    preamble = _included(_KERNEL.sub("", text), path.parent, set())
    found = {
        name: Kernel(name, _parameters(signature, f"{name} in {path.name}"), preamble, body)
        for name, signature, body in _KERNEL.findall(text)
    }
    return _read.setdefault(path, found)


@functools.cache
def portable_kernels() -> dict[str, Kernel]:
    """The kernels that every backend compiles, in its own dialect."""
    files = sorted(PORTABLE.glob("*.c"))
    return {name: kernel for path in files for name, kernel in read_kernels(path).items()}


@functools.cache
def read_defines(path: str | os.PathLike[str]) -> dict[str, int]:
    """A file's `#define NAME 1u` lines, so that the host never repeats a kernel's numbers."""
    text = Path(path).read_text(encoding="utf-8")
    return {name: int(value) for name, value in _DEFINE.findall(text)}


def _included(text: str, folder: Path, seen: set[str]) -> str:
    def contents(match: re.Match[str]) -> str:
        name = match[1]
        if name in seen:
            return ""
        seen.add(name)
        path = folder / name if (folder / name).exists() else PORTABLE / name
        return _included(path.read_text(encoding="utf-8"), folder, seen)

    return _INCLUDE.sub(contents, text)


def _parameters(signature: str, where: str) -> tuple[Parameter, ...]:
    parameters = []
    for declaration in signature.split(","):
        words = declaration.split()
        if len(words) != 2 or words[0] not in (*_SIMPLE, *_COMPOUNDS):
            raise BackendError(
                f"Kernel {where} has the parameter {declaration.strip()!r}. Write a kind and a "
                f"name; the kinds are {', '.join((*_SIMPLE, *_COMPOUNDS))}."
            )
        parameters.append(Parameter(*words))
    return tuple(parameters)
