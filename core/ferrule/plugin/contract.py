"""What a backend provides, and what it is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from ferrule.ir import Array, Graph, Node, Tensor, Weight

API_VERSION = 1


@dataclass(frozen=True)
class DeviceInfo:
    backend: str
    index: int
    name: str
    memory: int
    """In bytes."""
    software: bool = False
    """Whether it only emulates an accelerator. `backend="auto"` never picks one that does."""
    host: bool = False
    """Whether it computes in this process's memory. Ops that others decline fall back to it."""

    @property
    def id(self) -> str:
        return f"{self.backend}:{self.index}"


@dataclass(frozen=True)
class DeviceOptions:
    threads: int | None = None
    """Host threads to compute with; None leaves it to the backend."""
    deterministic: bool = False
    """Whether a row's result must have the same bits whatever else is in its batch."""


@dataclass(frozen=True)
class Slot:
    """Where a tensor is: a byte offset into one of the buffers of a run."""

    buffer: int
    offset: int


@dataclass(frozen=True)
class Program:
    """A graph that one device has accepted, with its memory planned.

    Buffer 0 is the arena, and the graph's states follow in order. Nodes must run in order, since
    tensors share bytes. The output of a `reshape` shares its input's slot unless that is a
    constant, and so does the output of an update.
    """

    graph: Graph
    slots: Mapping[Tensor, Slot]
    """For every tensor, those of loop bodies too, but constants and parameters bound to them."""
    weights: Mapping[Tensor, Any]
    """For every constant, what `Device.upload` gave."""


class Buffer(Protocol):
    """Device memory, which starts as zeros and is freed with its last reference."""

    def write(self, offset: int, data: Array) -> None:
        """Copies in `data`, which is flat bytes."""

    def read(self, offset: int, data: Array) -> None:
        """Fills `data`, which is flat bytes, once earlier runs are done."""


class Executable(Protocol):
    def run(self, buffers: Sequence[Buffer], extents: Sequence[int]) -> None:
        """Runs the program. `extents` are the lengths of `graph.dims`, in order.

        `buffers` is the same object as in the last run unless one of them was replaced.
        """


@dataclass(frozen=True)
class KernelTime:
    name: str
    node: Node
    """The node that the kernel computes, or helps to."""
    start: float
    """In seconds, from the start of the run."""
    seconds: float


@runtime_checkable
class Profiled(Protocol):
    """What an executable may add, so that a trace shows its kernels one by one."""

    def profile(self, buffers: Sequence[Buffer], extents: Sequence[int]) -> Sequence[KernelTime]:
        """Does what `run` does, waits for it, and gives each kernel's time."""


class Device(Protocol):
    """An open device. Its methods are called from one thread at a time."""

    def declines(self, node: Node) -> str | None:
        """Why it cannot run this node, or None if it can, with every attribute honoured."""

    def allocate(self, nbytes: int) -> Buffer: ...

    def upload(self, weight: Weight, matrix: bool) -> object:
        """Makes a weight resident, in any form.

        With `matrix`, it has two axes and is only multiplied by (`Op.matrices`) or gathered from
        along its first axis, so it may be repacked.
        """

    def compile(self, program: Program) -> Executable: ...

    def close(self) -> None:
        """Stops its threads and drops what it holds."""


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def api_version(self) -> int:
        """The `API_VERSION` that it was written for."""

    def devices(self) -> Sequence[DeviceInfo]:
        """Its devices. If none is usable, raises a `BackendError` with the cause and the cure."""

    def open(self, info: DeviceInfo, options: DeviceOptions) -> Device: ...
