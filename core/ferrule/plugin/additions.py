"""What a backend, a device, a buffer or an executable may add. Each is found by its methods."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from ferrule.ir import Node, Weight
from ferrule.plugin.contract import Buffer, DeviceInfo, Program


@runtime_checkable
class Screening(Protocol):
    """What a backend may add, if finding its devices means loading a driver."""

    def worth_asking(self) -> bool:
        """False if none of its devices could beat the host. `backend="auto"` then passes it by."""


@runtime_checkable
class Metered(Protocol):
    """What a device may add. Without it, all of `DeviceInfo.memory` counts as free."""

    def free_memory(self) -> int | None:
        """The bytes that it could allocate now, or None if it cannot tell."""


@runtime_checkable
class Measured(Protocol):
    """What a device may add. Without it, a weight takes its own size and there is no scratch."""

    def measure(
        self, weights: Sequence[tuple[Weight, bool]], programs: Sequence[Program]
    ) -> tuple[int, int]:
        """The bytes that these uploads would take on an empty device, and the scratch that these
        programs, whose `weights` are empty, would add. It allocates nothing and reads no weight."""


@dataclass(frozen=True)
class Peaks:
    read_rate: float
    """Bytes a second, from a buffer far larger than any cache."""
    int8_rate: float
    """Multiply-adds of 8-bit integers a second, with no wait for memory."""


@runtime_checkable
class Rated(Protocol):
    """What a device may add. Without it, a product with f32 weights gives the read rate."""

    def peaks(self) -> Peaks:
        """Measures them now, with the threads that it was opened with, in about a second."""


@runtime_checkable
class Peered(Protocol):
    """What a device may add. Each method is called on one device, while others are in use."""

    def reaches(self, other: DeviceInfo) -> bool:
        """Whether it can `fetch` what a device opened from `other`, in this process, lends."""

    def lend(self, buffer: Buffer, offset: int, nbytes: int) -> object:
        """A snapshot of those bytes as earlier work leaves them. It need not wait.

        Any number of devices may fetch it, and its last reference may go before they have.
        """

    def fetch(self, buffer: Buffer, offset: int, loan: object) -> None:
        """As `Buffer.write`, from what a device that it reaches has lent. It need not wait."""


@runtime_checkable
class Resizable(Protocol):
    """What a buffer may add, if copying it through the host would be slow."""

    def resized(self, nbytes: int) -> Buffer:
        """A new buffer that starts with this one's bytes, as far as they fit."""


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
