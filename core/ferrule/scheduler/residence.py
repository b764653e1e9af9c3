"""All that one open device holds for its plans: weights, state pools and the arena."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ferrule.compiler.fuse import FUSIONS, parts
from ferrule.errors import BackendError, DeviceLostError, GraphError, OutOfMemoryError
from ferrule.ir import Array, Graph, Node, Tensor, TensorType, Weight
from ferrule.plugin import Buffer, Device, DeviceInfo, Metered, Resizable
from ferrule.scheduler.failures import Blame, unpin
from ferrule.scheduler.outline import weight_forms


def state_bytes(type: TensorType, extents: Mapping[str, int]) -> int:
    return type.dtype.nbytes(type.resolve(extents))


class _Pool(NamedTuple):
    type: TensorType
    nbytes: int
    buffer: Buffer


class Residence:
    def __init__(
        self, info: DeviceInfo, device: Device, advice: str = "", unfused: Collection[str] = ()
    ) -> None:
        self.info = info
        self.device = device
        self.blame = Blame(info, advice)
        self._unfused = unfused
        self._weights: dict[tuple[Weight, bool], object] = {}
        self._pools: dict[str, _Pool] = {}
        self._arena: tuple[int, Buffer] | None = None
        self._bindings: dict[tuple[str, ...], tuple[Buffer, ...]] = {}

    def declines(self, node: Node) -> str | None:
        if self._unfused and self._switched_off(node):
            return "the option unfused switches it off"
        try:
            reason = self.device.declines(node)
        except Exception as error:
            self.blame.translate(error, f"being asked about {node}")
            raise
        if reason is not None and not (isinstance(reason, str) and reason):
            raise BackendError(
                f"The {self.info.backend} backend's declines() gave {reason!r:.60} for {node}. "
                "It must give None to accept a node, or a reason as text that is not empty."
            )
        if reason is None and "body" in node.attrs:
            return next(filter(None, map(self.declines, node.attrs["body"].graph.nodes)), None)
        return reason

    def free_memory(self) -> int:
        with self.blame.during("measuring its memory"):
            free = self.device.free_memory() if isinstance(self.device, Metered) else None
        return self.info.memory if free is None else free

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Gives back whatever was added inside, if that fails."""
        before = dict(self._weights), dict(self._pools), self._arena
        try:
            yield
        except BaseException:
            self._weights, self._pools, self._arena = before
            self._bindings.clear()
            raise
        finally:
            del before

    def upload(self, *graphs: Graph) -> dict[Tensor, object]:
        """The device's form of each constant. A weight is uploaded once for all plans."""
        forms = weight_forms(graphs)
        for weight, matrix in forms.values():
            if (weight, matrix) not in self._weights:
                with self.blame.during(f"uploading {weight.name or 'a constant'}"):
                    self._weights[weight, matrix] = self.device.upload(weight, matrix)
        return {tensor: self._weights[form] for tensor, form in forms.items()}

    def reserve_arena(self, nbytes: int) -> None:
        """Plans take turns, so one arena of the largest size serves them all."""
        if self._arena is None or self._arena[0] < nbytes:
            with self.blame.during(f"allocating {nbytes:,} bytes for a step's values"):
                self._arena = nbytes, self.device.allocate(nbytes)
            self._bindings.clear()

    def declare_pool(self, name: str, type: TensorType, extents: Mapping[str, int]) -> None:
        if name not in self._pools:
            self._pools[name] = self._new_pool(name, type, state_bytes(type, extents))
        elif self._pools[name].type != type:
            raise GraphError(f"State {name} is both {self._pools[name].type} and {type}.")

    def holds(self, name: str) -> bool:
        return name in self._pools

    def read(self, name: str, offset: int, data: Array) -> None:
        with self.blame.during(f"reading state {name}"):
            self._pools[name].buffer.read(offset, data)

    def write(self, name: str, offset: int, data: Array) -> None:
        with self.blame.during(f"writing state {name}"):
            self._pools[name].buffer.write(offset, data)

    def adopt_pool(self, name: str, source: Residence) -> None:
        """Copies a state from another device."""
        pool = source._pools[name]
        self._pools[name] = self._new_pool(name, pool.type, pool.nbytes, source._contents(name))

    def drop_pool(self, name: str) -> None:
        self._bindings.clear()
        del self._pools[name]

    @contextlib.contextmanager
    def growing(self, extents: Mapping[str, int], wary: bool = False) -> Iterator[None]:
        """Moves pools to larger buffers, one by one so that memory does not double. If this or
        another device then fails, they move back."""
        if wary and self.info.host:
            self._check_room(extents)
        before: dict[str, int] = {}
        try:
            for name in self._pools:
                type, old = self._pools[name].type, self._pools[name].nbytes
                if (nbytes := state_bytes(type, extents)) > old:
                    self._resize(name, nbytes)
                    before[name] = old
            yield
        except DeviceLostError:
            raise
        except BackendError as error:
            unpin(error)
            with contextlib.suppress(OutOfMemoryError):  # A pool that is too long still works.
                for name in reversed(before):
                    self._resize(name, before[name])
            raise

    def shrink(self, extents: Mapping[str, int]) -> None:
        with contextlib.suppress(OutOfMemoryError):  # A pool that is too long still works.
            for name in self._pools:
                type, old = self._pools[name].type, self._pools[name].nbytes
                if (nbytes := state_bytes(type, extents)) < old:
                    self._resize(name, nbytes)

    def bind(self, states: tuple[str, ...]) -> Sequence[Buffer]:
        """The buffers of a run: the same object until one of them is replaced."""
        if states not in self._bindings:
            assert self._arena
            pools = [self._pools[name].buffer for name in states]
            self._bindings[states] = (self._arena[1], *pools)
        return self._bindings[states]

    def close(self) -> None:
        self._weights.clear()
        self._pools.clear()
        self._bindings.clear()
        self._arena = None
        with contextlib.suppress(DeviceLostError), self.blame.during("closing"):
            self.device.close()

    def _switched_off(self, node: Node) -> bool:
        """A fusion also is if any of its parts is."""
        if node.op.name in self._unfused:
            return True
        return node.op.name in FUSIONS and any(map(self._switched_off, parts(node)))

    def _check_room(self, extents: Mapping[str, int]) -> None:
        pools = self._pools.values()
        added = sum(max(state_bytes(x.type, extents) - x.nbytes, 0) for x in pools)
        if added and added > (free := self.free_memory()):
            with self.blame.during(f"adding {added:,} bytes to its states"):
                raise OutOfMemoryError(f"{free:,} are free")

    def _resize(self, name: str, nbytes: int) -> None:
        self._bindings.clear()
        type, _, buffer = self._pools[name]
        if isinstance(buffer, Resizable):
            with self.blame.during(f"allocating {nbytes:,} bytes for state {name}"):
                self._pools[name] = _Pool(type, nbytes, buffer.resized(nbytes))
        else:
            self._pools[name] = self._new_pool(name, type, nbytes, self._contents(name)[:nbytes])

    def _contents(self, name: str) -> Array:
        with self.blame.during(f"reading state {name}"):
            contents = np.empty(self._pools[name].nbytes, np.uint8)
            self._pools[name].buffer.read(0, contents)
        return contents

    def _new_pool(
        self, name: str, type: TensorType, nbytes: int, contents: Array | None = None
    ) -> _Pool:
        with self.blame.during(f"allocating {nbytes:,} bytes for state {name}"):
            buffer = self.device.allocate(nbytes)
            if contents is not None:
                buffer.write(0, contents)
        return _Pool(type, nbytes, buffer)
