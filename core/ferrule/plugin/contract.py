"""What a backend provides, and what it is given.

Order: the writes, runs and reads of one device take effect in the order of their calls. `write`
and `run` may return before their work is done, and `read` waits for it.

Errors: any method that takes memory may raise `OutOfMemoryError`; the call then has no effect, and
the device stays usable. Any method but `close` may raise `DeviceLostError`; from then on only
`close` need work. Other failures are a `BackendError` that gives the cause and the cure.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ferrule.ir import Array, Graph, Node, Tensor, Weight

API_VERSION = 1
"""Goes up only when a backend written for the last one could stop working."""
ALIGNMENT = 256
"""Of every tensor: enough for any vector load, and for the buffer offsets of every GPU API."""
FEW_TOKENS = 16
"""A model has one plan for a token, one for up to this many, and one for more."""


@dataclass(frozen=True)
class DeviceInfo:
    backend: str
    """The backend's name."""
    index: int
    """Tells the backend's devices apart: 0 or more, and the same from one process to the next."""
    name: str
    memory: int
    """In bytes."""
    software: bool = False
    """Whether it only emulates an accelerator. `backend="auto"` never picks one that does."""
    host: bool = False
    """Whether it computes in this process's memory. Ops that others decline fall back to it."""
    priority: int = 0
    """Its claim to be faster than the host: `backend="auto"` picks the highest above 0. Give 1 to
    an integrated GPU, 2 to a discrete one, and 3 to a discrete one on its maker's own API."""

    @property
    def id(self) -> str:
        return f"{self.backend}:{self.index}"


@dataclass(frozen=True)
class DeviceOptions:
    threads: int | None = None
    """The most host threads to compute with; None leaves it to the backend."""
    deterministic: bool = False
    """Whether a row's result must have the same bits whatever else is in its batch."""
    tenants: int = 1
    """How many times the device is being opened to run at once. What a backend would take by
    default, such as every core, it divides by this."""
    unfused: frozenset[str] = frozenset()
    """The composites that the user has switched off. A device is never given them."""


@dataclass(frozen=True)
class Slot:
    """Where a tensor is: an aligned byte offset into one of the buffers of a run."""

    buffer: int
    offset: int


@dataclass(frozen=True)
class Program:
    """A graph that one device has accepted, with its memory planned.

    Buffer 0 is the arena, and the graph's states follow in order. Tensors are dense and row-major,
    and a state is stored in its type's GGUF layout, so its bytes can be copied to any buffer.

    Nodes must run in order, since tensors share bytes. A node's outputs do not overlap its inputs,
    with two exceptions: the output of a `reshape` has its input's slot, if that has one, and so has
    the output of an update.
    """

    graph: Graph
    slots: Mapping[Tensor, Slot]
    """For every tensor, those of loop bodies too, but constants and parameters bound to them."""
    weights: Mapping[Tensor, Any]
    """For every constant, those of loop bodies too, what `Device.upload` gave."""


class Buffer(Protocol):
    """Device memory, which starts as zeros.

    It is freed with its last reference, which may go while a run that uses it is under way, or
    after its device is closed. `data` is a contiguous uint8 array of one axis, which may be empty.
    It fits in the buffer at `offset`, and neither need be aligned.
    """

    def write(self, offset: int, data: Array) -> None:
        """Copies in `data`, after earlier runs. The caller may change `data` once this returns."""

    def read(self, offset: int, data: Array) -> None:
        """Waits for earlier writes and runs, and fills `data`.

        Raises an error of those runs that has not been raised yet.
        """


class Executable(Protocol):
    """A compiled program. It keeps its weights and scratch alive, until its last reference goes."""

    def run(self, buffers: Sequence[Buffer], extents: Sequence[int]) -> None:
        """Runs the program, or starts to. `extents` are the lengths of `graph.dims`, in order.

        An extent is between 0 and its limit, and a state's buffer may hold no more than its extent.
        `buffers` is the same object as in the last run unless one of them was replaced. Other
        programs share the arena, so a run knows only its inputs there, and writes only to the slots
        of what it computes.

        An index out of range, a negative one too, must touch no memory. A device that can tell
        raises `InputError`, from this call or from the next `read`. Either way it stays usable, and
        that run's outputs, and the rows of state that it was to update, may hold anything.
        """


class Device(Protocol):
    """An open device. One thread at a time calls it, its buffers and its executables, though not
    always the same thread."""

    def declines(self, node: Node) -> str | None:
        """Why it cannot run this node, or None if it can, with every attribute honoured.

        It declines an op, an attribute or a type that it does not know. It is asked often, also
        about nodes that never run, so the answer is quick, never changes, and follows from the
        node's op, attributes and tensors, without reading a weight's bytes. The nodes of a loop's
        body are asked about one by one.
        """

    def allocate(self, nbytes: int) -> Buffer:
        """A buffer of that many zeros, or `OutOfMemoryError`. `nbytes` may be 0."""

    def upload(self, weight: Weight, matrix: bool) -> object:
        """Makes a weight resident, in any form that loses nothing, or raises `OutOfMemoryError`.

        With `matrix`, it has two axes and is only multiplied by (`Op.matrices`) or gathered from
        along its first axis, so it may be repacked. A device that accepts an op on experts also
        gets their stacks so, with three axes. Programs share the result, which may keep
        `weight.data` but never writes to it. It is freed with its last reference, or by `close`.
        """

    def compile(self, program: Program) -> Executable:
        """Does all the work that need not be done for each run. No node in it was declined."""

    def close(self) -> None:
        """Waits for its runs, stops its threads and drops what it holds.

        It may be called again, and on a lost device. Nothing else is called after it.
        """


class Backend(Protocol):
    @property
    def name(self) -> str:
        """The name of its entry point."""

    @property
    def api_version(self) -> int:
        """The version of the contract that it was written for, which is 1."""

    def devices(self) -> Sequence[DeviceInfo]:
        """Its devices, best first. It is quick, since `backend="auto"` asks every backend.

        If none is usable, raises a `BackendError` with the cause and the cure.
        """

    def open(self, info: DeviceInfo, options: DeviceOptions) -> Device:
        """Opens one of its devices. Each call gives a `Device` that is independent of the others.

        Raises a `BackendError` if it cannot honour an option.
        """
