"""A kernel launch as data, and the barriers that a list of them needs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from ferrule.errors import BackendError
from ferrule.ir import Dim, Node
from ferrule.kernelkit.kernel import Kernel
from ferrule.plugin import Buffer


@dataclass(frozen=True)
class Size:
    """A count that may follow a run-time length: ceil(extent * scale / per) * times."""

    scale: int
    dim: Dim | None = None
    per: int = 1
    times: int = 1

    @classmethod
    def of(cls, *lengths: int | Dim) -> Size:
        """The product of some axes of a shape."""
        if sum(isinstance(length, Dim) for length in lengths) > 1:
            raise BackendError("A Size follows one run-time length at most.")
        size = cls(1)
        for length in lengths:
            size = replace(size, dim=length) if isinstance(length, Dim) else size * length
        return size

    def __mul__(self, factor: int) -> Size:
        if self.per == 1:
            return replace(self, scale=self.scale * factor)
        return replace(self, times=self.times * factor)

    def tiles(self, per: int) -> Size:
        """How many tiles of `per` cover it."""
        if self.per != 1:
            raise BackendError("A Size that counts tiles cannot be cut into tiles again.")
        return replace(self, per=per)

    def at(self, extents: Mapping[str, int]) -> int:
        extent = extents[self.dim.name] if self.dim else 1
        return -(-extent * self.scale // self.per) * self.times

    @property
    def limit(self) -> int:
        return self.at({self.dim.name: self.dim.limit} if self.dim else {})


@dataclass(frozen=True)
class View:
    """Bytes on the device, from a multiple of 256."""

    buffer: Buffer | int
    """A buffer, or its place among those of a run."""
    offset: int
    nbytes: int
    """At most: a state's buffer ends sooner while it has not grown to its limit."""

    def holder(self, buffers: Sequence[Buffer]) -> Buffer:
        return buffers[self.buffer] if isinstance(self.buffer, int) else self.buffer

    def overlaps(self, other: View) -> bool:
        return (
            self.offset < other.offset + other.nbytes
            and other.offset < self.offset + self.nbytes
            and self.buffer == other.buffer
        )


@dataclass(frozen=True)
class Values:
    """A tensor of any type, with what a kernel needs to decode it."""

    view: View
    format: int
    groups: int
    state: bool
    """Whether it changes from run to run, and so is as in a file and never repacked."""
    planes: bool
    """Whether it is in a block format, and read as planes. A state that is so holds only zeros."""


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    node: Node
    groups: Size
    """Work groups, in one dimension. Launching more is harmless: they return at once."""
    threads: int
    arguments: tuple[View | int | float | None, ...]
    """One for each of the kernel's fields. The stream supplies a `Fault` or a `Shared`."""

    @property
    def constants(self) -> dict[str, int]:
        pairs = zip(self.kernel.fields, self.arguments, strict=True)
        return {field.name: cast("int", x) for field, x in pairs if field.kind == "Constant"}

    def given(self, *kinds: str) -> list[View | int | float | None]:
        """The arguments of these kinds, in order."""
        pairs = zip(self.kernel.fields, self.arguments, strict=True)
        return [argument for field, argument in pairs if field.kind in kinds]


_LONGEST_WAVE = 64
"""Keeps the search for overlaps linear in the length of a program."""


def into_waves(launches: Iterable[Launch]) -> list[list[Launch]]:
    """Cuts launches, in their order, wherever one touches bytes that an earlier one of its wave
    writes, or writes bytes that it reads. Only between waves is a barrier needed."""
    waves: list[list[Launch]] = []
    read: list[View] = []
    written: list[View] = []
    for launch in launches:
        reads, writes = (_views(launch, kind) for kind in ("In", "Out"))
        clash = _overlap(reads + writes, written) or _overlap(writes, read)
        if not waves or clash or len(waves[-1]) == _LONGEST_WAVE:
            waves.append([])
            read, written = [], []
        waves[-1].append(launch)
        read += reads
        written += writes
    return waves


def _views(launch: Launch, kind: str) -> list[View]:
    return [view for view in launch.given(kind) if isinstance(view, View)]


def _overlap(some: list[View], others: list[View]) -> bool:
    return any(view.overlaps(other) for view in some for other in others)
