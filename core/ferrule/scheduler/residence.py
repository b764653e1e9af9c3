"""All that one open device holds for its plans: weights, state pools and the arena."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ferrule.errors import GraphError
from ferrule.ir import Graph, Node, Tensor, TensorType, Weight, gather
from ferrule.plugin import Buffer, Device, DeviceInfo


class Residence:
    def __init__(self, info: DeviceInfo, device: Device) -> None:
        self.info = info
        self.device = device
        self._weights: dict[tuple[Weight, bool], object] = {}
        self._pools: dict[str, tuple[TensorType, int, Buffer]] = {}
        self._arena: tuple[int, Buffer] | None = None
        self._bindings: dict[tuple[str, ...], tuple[Buffer, ...]] = {}

    def declines(self, node: Node) -> str | None:
        reason = self.device.declines(node)
        if reason is None and "body" in node.attrs:
            return next(filter(None, map(self.declines, node.attrs["body"].graph.nodes)), None)
        return reason

    def upload(self, graph: Graph) -> dict[Tensor, object]:
        """The device's form of each constant. A weight is uploaded once for all plans."""
        uploaded = {}
        for tensor, matrix in _constants(graph):
            weight = tensor.origin
            assert isinstance(weight, Weight)
            if (weight, matrix) not in self._weights:
                self._weights[weight, matrix] = self.device.upload(weight, matrix)
            uploaded[tensor] = self._weights[weight, matrix]
        return uploaded

    def reserve_arena(self, nbytes: int) -> None:
        """Plans take turns, so one arena of the largest size serves them all."""
        if self._arena is None or self._arena[0] < nbytes:
            self._bindings.clear()
            self._arena = nbytes, self.device.allocate(nbytes)

    def declare_pool(self, name: str, type: TensorType, extents: Mapping[str, int]) -> None:
        if name not in self._pools:
            nbytes = type.dtype.nbytes(type.resolve(extents))
            self._pools[name] = type, nbytes, self.device.allocate(nbytes)
        elif self._pools[name][0] != type:
            raise GraphError(f"State {name} is both {self._pools[name][0]} and {type}.")

    def grow_pools(self, extents: Mapping[str, int]) -> None:
        """Moves pools to larger buffers, one by one so that memory does not double."""
        self._bindings.clear()
        for name, (type, old_bytes, old) in self._pools.items():
            nbytes = type.dtype.nbytes(type.resolve(extents))
            if nbytes > old_bytes:
                contents = np.empty(old_bytes, np.uint8)
                old.read(0, contents)
                new = self.device.allocate(nbytes)
                new.write(0, contents)
                self._pools[name] = type, nbytes, new

    def bind(self, states: tuple[str, ...]) -> Sequence[Buffer]:
        """The buffers of a run: the same object until one of them is replaced."""
        if states not in self._bindings:
            assert self._arena
            self._bindings[states] = (self._arena[1], *(self._pools[name][2] for name in states))
        return self._bindings[states]

    def close(self) -> None:
        self._weights.clear()
        self._pools.clear()
        self._bindings.clear()
        self._arena = None
        self.device.close()


def _constants(graph: Graph) -> Iterator[tuple[Tensor, bool]]:
    """Each constant, those of loop bodies too, with whether it is used purely as a matrix."""
    for tensor in graph.constants:
        roles = {_role(node, tensor) for node in graph.readers[tensor] if node}
        yield tensor, len(tensor.shape) == 2 and "matrix" in roles and "other" not in roles
    for node in graph.nodes:
        if "body" in node.attrs:
            yield from _constants(node.attrs["body"].graph)


def _role(node: Node, tensor: Tensor) -> str:
    if node.op is gather and node.attrs["axis"] == 0 and node.inputs[1] is not tensor:
        return "table"
    as_matrix = node.inputs[node.op.matrices].count(tensor) == node.inputs.count(tensor)
    return "matrix" if as_matrix else "other"
