"""A plan before anything is allocated: its stages, what they copy, and the memory they need."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ferrule.compiler.memory import MemoryPlan, plan_parts
from ferrule.compiler.partition import partition, value_names
from ferrule.ir import Graph, Node, Tensor, Weight, gather, matmul
from ferrule.plugin import DeviceInfo
from ferrule.scheduler.placement import Placement, Remark


class Stage(NamedTuple):
    """A run of nodes on one device. Values have the same names in every stage."""

    device: DeviceInfo
    graph: Graph
    memory: MemoryPlan
    writes: tuple[str, ...]
    """The inputs that are not on the device yet."""
    reads: tuple[str, ...]
    """The outputs that the caller or another device needs."""


class Outline(NamedTuple):
    graph: Graph
    stages: Sequence[Stage]
    placement: Placement
    unfused: tuple[Remark, ...]
    """The fusions that were found and not made."""
    exiled: Mapping[str, str]
    """The states that have fallen back to the host, in this plan or an earlier one, and why."""

    def stages_by_device(self) -> dict[DeviceInfo, list[Stage]]:
        grouped: dict[DeviceInfo, list[Stage]] = {}
        for stage in self.stages:
            grouped.setdefault(stage.device, []).append(stage)
        return grouped


def cut_into_stages(
    graph: Graph, place: Callable[[Node], DeviceInfo], starts: Collection[Node | None] = ()
) -> list[Stage]:
    """A value is read from its device at most once, and written to each other at most once."""
    parts = partition(graph, place, starts)
    names = value_names(graph)
    results = {names[tensor] for tensor in graph.outputs.values()}
    readers: dict[str, set[DeviceInfo]] = {}
    for device, part in parts:
        for name in part.inputs:
            readers.setdefault(name, set()).add(device)
    present: set[tuple[DeviceInfo, str]] = set()
    stages = []
    for (device, part), memory in zip(parts, plan_parts(parts), strict=True):
        writes = [name for name in part.inputs if (device, name) not in present]
        reads = [
            name for name in part.outputs if name in results or readers.get(name, set()) - {device}
        ]
        present.update((device, name) for name in (*part.inputs, *part.outputs))
        stages.append(Stage(device, part, memory, tuple(writes), tuple(reads)))
    return stages


def weight_forms(graphs: Iterable[Graph]) -> dict[Tensor, tuple[Weight, bool]]:
    """Each constant's weight, with whether these graphs use it purely as a matrix, or as a
    stack of them."""
    roles: dict[Tensor, set[str]] = {}
    for graph in graphs:
        for node in graph.nodes:
            for tensor, role in constants_read(node):
                roles.setdefault(tensor, set()).add(role)
    tied = {"matrix", "table"}
    return {
        tensor: (tensor.origin, used == {"matrix"} or (used == tied and len(tensor.shape) == 2))
        for tensor, used in roles.items()
        if isinstance(tensor.origin, Weight)
    }


def constants_read(node: Node) -> Iterator[tuple[Tensor, str]]:
    """Each constant, those of a loop's body too, as a "table", a "matrix" or "other"."""
    for tensor in node.inputs:
        if isinstance(tensor.origin, Weight):
            yield tensor, _role(node, tensor)
    if "body" in node.attrs:
        for inner in node.attrs["body"].graph.nodes:
            yield from constants_read(inner)


def _role(node: Node, tensor: Tensor) -> str:
    if node.op is gather and node.attrs["axis"] == 0 and node.inputs[1] is not tensor:
        return "table"
    if node.op is matmul and len(tensor.shape) > 2:
        return "other"  # Only a backend that runs the experts' ops is given a stack to repack.
    as_matrix = node.inputs[node.op.matrices].count(tensor) == node.inputs.count(tensor)
    return "matrix" if as_matrix else "other"
