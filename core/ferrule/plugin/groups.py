"""Backends that compute on other backends' devices, and what Ferrule gives them to do it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from ferrule.ir import Graph, Node
from ferrule.plugin.contract import Buffer, DeviceInfo, DeviceOptions


@dataclass(frozen=True)
class GroupInfo(DeviceInfo):
    """Several devices that act as one. Opening it gives a `Group`."""

    members: tuple[str, ...] = ()
    """Each member's device, as its `Need` names it."""
    shares: tuple[float, ...] = ()
    """Each member's part of the work. They sum to 1."""


class Grouping(Protocol):
    """What a backend may add. It then need list no device."""

    def group(self, index: int, members: Sequence[str], shares: Sequence[float]) -> GroupInfo:
        """`members` are backends' names or device ids. Either list may be empty, for a default."""


@dataclass(frozen=True)
class Need:
    """What some plans would take of one device's memory, in bytes."""

    device: str
    host: bool
    """Whether the memory is a machine's main memory."""
    free: int
    weights: int
    states: int
    working: int
    """The arena, and the kernels' scratch."""
    moving: int
    """The most that is held twice for a moment, while a buffer is replaced by a larger one."""

    @property
    def total(self) -> int:
        return self.weights + self.states + self.working


@dataclass(frozen=True)
class Work:
    """What one member does for a program."""

    device: str
    ops: int
    decomposed: Sequence[tuple[str, str]]
    """The op and the reason, for each node that does not run as it was written."""


class Group(Protocol):
    """What the device of a `GroupInfo` adds. Its executables have `work`, a list of `Work`."""

    def needs(self, graphs: Sequence[Graph], extents: Mapping[str, int]) -> Sequence[Need]:
        """What each member would take for these programs, with states of these lengths."""


class Mail(Protocol):
    """Where a task's results go, and where its late inputs come from."""

    @property
    def direct(self) -> Collection[str]:
        """The outputs to send as what `Peered.lend` gives, and not as arrays."""

    def send(self, name: str, value: object) -> None:
        """Takes an output as soon as it is there. It must not wait for a receiver."""

    def receive(self, name: str) -> object:
        """An input, as an array or as a peer's loan. All that is computed so far has been sent."""


class Task(Protocol):
    """A graph that is compiled on a session's device."""

    @property
    def work(self) -> Work: ...

    def run(self, states: Mapping[str, Buffer], extents: Mapping[str, int], mail: Mail) -> None:
        """Runs it. `states` has a buffer from `Session.allocate` for each of the graph's."""


class Session(Protocol):
    """An open device that takes whole graphs. Its tasks share weights and an arena."""

    def declines(self, node: Node) -> str | None:
        """Why it cannot run this node even as simpler ops, or None if it can."""

    def allocate(self, nbytes: int) -> Buffer: ...

    def reaches(self, other: DeviceInfo) -> bool:
        """Whether its tasks can receive the loans of a session on `other`."""

    def compile(self, graph: Graph, late: Collection[str]) -> Task:
        """Fuses, decomposes and plans it. Its run pauses at the first reader of each input that is
        `late`. Any input is asked for at the last pause ahead of its first reader, or the start."""

    def need(
        self, graphs: Sequence[tuple[Graph, Collection[str]]], extents: Mapping[str, int]
    ) -> Need:
        """What those calls of `compile` and their states would take. It allocates nothing."""

    def close(self) -> None: ...


class Host(Protocol):
    """Ferrule, as a plugin sees it. Keep it for later: it cannot be used inside the hook."""

    def devices(self) -> Sequence[DeviceInfo]:
        """Those of every usable backend."""

    def select(self, request: str) -> DeviceInfo:
        """The device for "auto", a backend's name or a device id."""

    def session(self, info: DeviceInfo, options: DeviceOptions) -> Session: ...
