"""The little that the kit needs of a GPU API: a queue that runs its commands in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ferrule.ir import Dim
from ferrule.kernelkit.launch import Launch, Size, View

Memory = Any
"""What a stream allocates."""


@dataclass(frozen=True, eq=False)
class Segment:
    """Launches with no loop among them. A model's step is one segment."""

    waves: Sequence[Sequence[Launch]]
    """The launches of a wave may overlap in time. Each wave must see all that came before."""
    dims: Sequence[Dim]
    """A kernel's `extent(i)` is the length of `dims[i - 1]`, and `extent(0)` is 1."""
    results: Sequence[tuple[View, Size]]
    """What will be read next, with its length in bytes, for a driver that can fetch it ahead."""

    @property
    def launches(self) -> list[Launch]:
        return [launch for wave in self.waves for launch in wave]

    def groups(self, extents: Sequence[int]) -> list[int]:
        """How many work groups each launch needs, which may be none."""
        named = {dim.name: extent for dim, extent in zip(self.dims, extents, strict=True)}
        return [launch.groups.at(named) for launch in self.launches]


class Recording(Protocol):
    def resize(self, extents: Sequence[int]) -> None:
        """Called before the first run, and before any whose extents differ from the last."""

    def replay(self) -> None:
        """Starts the segment, after all that was queued before. It need not wait."""

    def time(self) -> Sequence[tuple[float, float]]:
        """Runs the segment, and gives each launch's start and length in seconds."""


class Stream(Protocol):
    """Every method but `close`, a recording's too, is called inside `with stream`. Only `wait`
    need wait. It may also be `Metered`, and `Peered`, with its own memory in place of buffers."""

    @property
    def threads(self) -> int:
        """The size of a work group for the portable kernels: a power of two, and at least 16."""

    @property
    def up(self) -> memoryview:
        """Host bytes that uploads come from: at least 2 MiB, and best pinned."""

    @property
    def down(self) -> memoryview:
        """Host bytes that downloads go to."""

    def __enter__(self) -> object: ...

    def __exit__(self, kind: object, error: BaseException | None, traceback: object, /) -> None: ...

    def allocate(self, nbytes: int) -> Memory:
        """Zeros, which allow weak references and outlive the work that uses them. `nbytes` is a
        positive multiple of 16."""

    def upload(self, memory: Memory, offset: int, nbytes: int, place: int) -> None:
        """From that place in `up`."""

    def download(self, memory: Memory, offset: int, nbytes: int, place: int) -> None:
        """To that place in `down`."""

    def record(self, segment: Segment, find: Callable[[View], Memory], table: Memory) -> Recording:
        """Binds every launch, once. `find` gives the memory that a view lies in. The recording must
        keep neither alive: it is dropped before it could be replayed without that memory. At each
        replay, `table` has the extents, as 32-bit words."""

    def wait(self) -> tuple[int, int] | None:
        """Gives the index and the bound, if a kernel has reported any since the last wait."""

    def close(self) -> None: ...
