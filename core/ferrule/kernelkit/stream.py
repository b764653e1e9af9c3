"""Buffers and runs, on top of a backend's `Stream`.

Small writes wait for the next launch, and a run's results are copied back right behind it. So a
step's inputs, kernels and outputs cost one wait. A result that the host left unread, because it was
lent or is for a later program, is not copied back the next time.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar, cast

import numpy as np

from ferrule import system
from ferrule.errors import BackendError, InputError
from ferrule.ir import Array
from ferrule.kernelkit.contract import Memory, Recording, Segment, Stream
from ferrule.kernelkit.launch import View
from ferrule.plugin import Buffer, DeviceInfo, Metered, Peered

Result = TypeVar("Result")

STAGING_BYTES = 16 << 20
"""A good size for host memory that copies pass through."""
_PART_BYTES = 2 << 20
"""A long write is sent in parts, so that one crosses the bus while the next is staged."""
_UNIT = 16
FEWEST_THREADS = 16

_forks = 0
"""Counted, since asking for the process's id would cost a step several system calls."""


def _forked() -> None:
    global _forks
    _forks += 1


system.after_fork(_forked)


def take_fault(report: memoryview) -> tuple[int, int] | None:
    """What `wait` gives, from two 32-bit words in which a kernel may have stored an index and one
    more than its bound. It clears them."""
    words = report.cast("B").cast("i")
    index, beyond, words[1] = words[0], words[1], 0
    return (index, beyond % 2**32 - 1) if beyond else None


def addresses(find: Callable[[View], Memory], fault: int) -> Callable[[View | None], int]:
    """For memory that has an `address`: gives that of a view, or for None the fault report's."""
    return lambda view: find(view).address + view.offset if view else fault


class _Loan(NamedTuple):
    length: int
    lent: object


class StreamDriver:
    def __init__(self, stream: Stream) -> None:
        self.threads = threads = stream.threads
        if threads < FEWEST_THREADS or threads & threads - 1:
            raise BackendError(
                f"A stream's `threads` is a power of two from {FEWEST_THREADS}, not {threads}."
            )
        if len(stream.up) < _PART_BYTES or not len(stream.down):
            raise BackendError(f"A stream's `up` and `down` take at least {_PART_BYTES:,} bytes.")
        self._stream = stream
        self._open, self._forks = True, _forks
        self._writes: list[tuple[Memory, int, int, int]] = []
        """What is staged and not yet sent, as `upload` takes it."""
        self._staged = 0
        self._unread: set[int] = set()
        """That of the last recording to run."""
        self._fetched: list[tuple[weakref.ref[Memory], int, int, int]] = []
        self._busy = False
        self._fault: tuple[int, int] | None = None

    def allocate(self, nbytes: int) -> _Buffer:
        self._check()
        nbytes = max(nbytes + -nbytes % _UNIT, _UNIT)
        with self._stream:
            self._send()  # A write that waits keeps its memory from being freed.
            self._busy = True
            return _Buffer(self, self._stream.allocate(nbytes), nbytes)

    def record(self, segment: Segment, buffers: Sequence[Buffer]) -> Replay:
        def find(view: View) -> Memory:
            return cast("_Buffer", view.holder(buffers)).memory

        table = self.allocate(4 * len(segment.dims))
        with self._stream:
            work = self._stream.record(segment, find, table.memory)
        return Replay(self, segment, work, find, table)

    def free_memory(self) -> int | None:
        self._check()
        stream = self._stream
        with stream:
            return stream.free_memory() if isinstance(stream, Metered) else None

    def reaches(self, other: DeviceInfo) -> bool:
        self._check()
        stream = self._stream
        with stream:
            return isinstance(stream, Peered) and stream.reaches(other)

    def lend(self, buffer: Buffer, offset: int, nbytes: int) -> object:
        source, stream = cast("_Buffer", buffer), cast("Peered", self._stream)
        source._check(offset, nbytes)
        with self._stream:
            self._send()
            self._busy = True
            return _Loan(nbytes, stream.lend(source.memory, offset, nbytes) if nbytes else None)

    def fetch(self, buffer: Buffer, offset: int, loan: object) -> None:
        target, stream = cast("_Buffer", buffer), cast("Peered", self._stream)
        if not isinstance(loan, _Loan):
            raise BackendError(f"A device cannot fetch {loan!r:.60}: no peer of it lent that.")
        target._check(offset, loan.length)
        if loan.length:
            with self._stream:
                self._send()
                self._fetched, self._busy = [], True
                stream.fetch(target.memory, offset, loan.lent)

    def close(self) -> None:
        self._open, self._writes = False, []
        if self._forks == _forks:  # A driver's threads and locks do not survive a fork.
            self._stream.close()

    def _write(self, memory: Memory, offset: int, data: Array) -> None:
        length = len(data)
        if length > _PART_BYTES:
            for first in range(0, length, _PART_BYTES):
                self._write(memory, offset + first, data[first : first + _PART_BYTES])
                with self._stream:
                    self._send()
        elif length:
            self._fetched = []
            if self._staged + length > len(self._stream.up):
                self._wait()
            place, self._staged = self._staged, self._staged + length + -length % _UNIT
            self._stream.up[place : place + length] = data.data
            self._writes.append((memory, offset, length, place))

    def _read(self, memory: Memory, offset: int, data: Array) -> None:
        down, length = self._stream.down, len(data)
        if length > len(down):
            for first in range(0, length, len(down)):
                self._read(memory, offset + first, data[first : first + len(down)])
            return
        place = self._fetch(memory, offset, length) if length else 0
        self._wait()
        data.data[:] = down[place : place + length]
        self._unread.discard(offset)
        if self._fault:
            (index, bound), self._fault = self._fault, None
            raise InputError(f"An index is out of range: {index} is not in 0 to {bound - 1}.")

    def _launch(
        self,
        start: Callable[[], Result],
        results: Iterable[tuple[weakref.ref[Memory], int, int]],
        unread: set[int],
    ) -> Result:
        """Sends the staged writes, the work, and as many of `results` as there is room for."""
        self._check()
        with self._stream:
            self._send()
            self._unread, self._fetched, self._busy = unread, [], True
            outcome = start()
            self._download([x for x in results if x[1] not in unread] if unread else results)
            for _, offset, _, _ in self._fetched:
                unread.add(offset)
        return outcome

    def _check(self) -> None:
        """Pinned memory is gone too, both after `close` and in a forked child."""
        if not self._open:
            raise BackendError("This device is closed.")
        if self._forks != _forks:
            raise BackendError("A GPU device does not survive a fork.")

    def _wait(self) -> None:
        """Afterwards all of `up` is free."""
        if self._busy or self._writes:
            with self._stream:
                self._send()
                self._fault = self._stream.wait() or self._fault
        self._busy, self._staged = False, 0

    def _send(self) -> None:
        for write in self._writes:
            self._busy = True
            self._stream.upload(*write)
        self._writes = []

    def _download(self, ranges: Iterable[tuple[weakref.ref[Memory], int, int]]) -> None:
        self._fetched, used = [], 0
        for held, offset, length in ranges:
            if 0 < length <= len(self._stream.down) - used:
                self._busy = True
                self._stream.download(held(), offset, length, used)
                self._fetched.append((held, offset, length, used))
                used += length + -length % _UNIT

    def _fetch(self, memory: Memory, offset: int, length: int) -> int:
        """Where in `down` these bytes are, or will be when the device is done."""
        for held, start, fetched, place in self._fetched:
            if held() is memory and start <= offset and offset + length <= start + fetched:
                return place + offset - start
        with self._stream:
            self._send()
            self._download([(weakref.ref(memory), offset, length)])
        return 0


class _Buffer:
    def __init__(self, driver: StreamDriver, memory: Memory, nbytes: int) -> None:
        self.memory = memory
        self._driver = driver
        self._nbytes = nbytes

    def write(self, offset: int, data: Array) -> None:
        self._check(offset, len(data))
        self._driver._write(self.memory, offset, data)

    def read(self, offset: int, data: Array) -> None:
        self._check(offset, len(data))
        self._driver._read(self.memory, offset, data)

    def _check(self, offset: int, length: int) -> None:
        self._driver._check()
        if not 0 <= offset <= self._nbytes - length:
            raise BackendError(f"{length:,} bytes at {offset:,} lie outside their buffer.")


class Replay:
    """A stream's recording, with the extents that go before it and the results that follow."""

    def __init__(
        self,
        driver: StreamDriver,
        segment: Segment,
        work: Recording,
        find: Callable[[View], Memory],
        table: _Buffer,
    ) -> None:
        self._driver = driver
        self._work = work
        self._table = table
        self._names = [dim.name for dim in segment.dims]
        self._results = [(weakref.ref(find(x)), x.offset, size) for x, size in segment.results]
        self._unread: set[int] = set()
        """The offsets of the results that were downloaded, and have not been read since."""
        self._extents: list[int] | None = None
        self._ranges: list[tuple[weakref.ref[Memory], int, int]] = []
        """The results, at the last extents."""

    def replay(self, extents: Sequence[int]) -> None:
        start = self._sized(self._work.replay, extents)
        self._driver._launch(start, self._ranges, self._unread)

    def time(self, extents: Sequence[int]) -> Sequence[tuple[float, float]]:
        return self._driver._launch(self._sized(self._work.time, extents), (), set())

    def _sized(self, start: Callable[[], Result], extents: Sequence[int]) -> Callable[[], Result]:
        """New extents are staged now, and the stream hears of them as part of the launch."""
        if self._extents == list(extents):
            return start
        self._extents, named = None, dict(zip(self._names, extents, strict=True))
        self._table.write(0, np.array(extents, np.uint32).view(np.uint8))
        self._ranges = [(held, offset, size.at(named)) for held, offset, size in self._results]

        def resized() -> Result:
            self._work.resize(extents)
            self._extents = list(extents)
            return start()

        return resized
