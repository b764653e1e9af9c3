"""A plan's graph as a few short figures: layers that are alike are drawn once."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ferrule.cli.explanation.report import layers, stored, stored_name
from ferrule.compiler.fuse import FUSIONS
from ferrule.compiler.place import place
from ferrule.ir import Graph, Node, Tensor, reshape
from ferrule.ir.tensor import Input
from ferrule.plugin import DeviceInfo
from ferrule.scheduler.outline import Outline

_BEFORE, _AFTER = "Embedding", "Head"


@dataclass(frozen=True)
class Box:
    """One op. `stored` has its weights and states, with their types in any of the alike layers."""

    op: str
    fused: bool
    device: DeviceInfo
    inputs: Sequence[str]
    stored: Sequence[tuple[str, str]]
    result: str


@dataclass(frozen=True)
class Wire:
    """The results of box `source` on their way to later boxes. Box -1 is the figure before."""

    source: int
    targets: Sequence[int]
    lane: int


@dataclass(frozen=True)
class Figure:
    title: str
    repeats: int
    boxes: Sequence[Box]
    wires: Sequence[Wire]


def sections(graph: Graph) -> dict[Node, int | str]:
    """Each node's layer. Weightless nodes join the side that cuts the fewest values."""
    known: dict[Node, int | str] = {
        node: found[0] for node in graph.nodes if (found := layers(node))
    }
    serials = [node.serial for node in known]
    if not serials:
        return dict.fromkeys(graph.nodes, _BEFORE)
    first_layer = min(known.values())
    first_layer_ends = max(node.serial for node, layer in known.items() if layer == first_layer)
    for node in graph.nodes:
        readers = [reader for x in node.outputs for reader in graph.readers[x] if reader]
        shared = any(reader.serial > first_layer_ends for reader in readers)
        if node.serial < serials[0] and (stored(node) or shared):
            known[node] = _BEFORE
        elif node.serial > serials[-1] and stored(node):
            known[node] = _AFTER
    every = list(dict.fromkeys(known[node] for node in reversed(graph.nodes) if node in known))
    return place(graph, lambda node: [known[node]] if node in known else every)


def figures(outline: Outline) -> list[Figure]:
    graph, section = outline.graph, sections(outline.graph)
    devices = (stage.device for stage in outline.stages for _ in stage.graph.nodes)
    where = dict(zip(graph.nodes, devices, strict=True))
    drawn = (node for node in graph.nodes if node.op is not reshape)
    runs = [list(nodes) for _, nodes in itertools.groupby(drawn, section.__getitem__)]

    def likeness(nodes: Sequence[Node]) -> Hashable:
        return tuple((node.op, node.types, len(stored(node)), where[node]) for node in nodes)

    result = []
    for _, group in itertools.groupby(runs, likeness):
        alike = list(group)
        first, last = section[alike[0][0]], section[alike[-1][0]]
        title = f"Layer {first}" if first == last else f"Layers {first} to {last}"
        boxes = [_box(nodes, where[nodes[0]]) for nodes in zip(*alike, strict=True)]
        result.append(
            Figure(first if isinstance(first, str) else title, len(alike), boxes, _wires(alike[0]))
        )
    return result


def _box(alike: Sequence[Node], device: DeviceInfo) -> Box:
    node = alike[0]
    held = []
    for tensors in zip(*map(stored, alike), strict=True):
        name = re.sub(r"^blk\.[0-9]+\.|\.weight$|\.[0-9]+$", "", stored_name(tensors[0]))
        held.append((name, "/".join(dict.fromkeys(tensor.dtype.name for tensor in tensors))))
    sources = dict.fromkeys(map(_source, node.inputs))
    inputs = [source.name for source in sources if isinstance(source, Input)]
    shapes = (re.sub(r"<=[0-9]+", "", repr(type)) for type in node.types)
    result = "in place" if node.op.updates else ", ".join(shapes)
    return Box(node.op.name, node.op.name in FUSIONS, device, inputs, held, result)


def _source(tensor: Tensor) -> object:
    """Its origin, seen through reshapes, which move nothing and are not drawn."""
    while isinstance(tensor.origin, Node) and tensor.origin.op is reshape:
        tensor = tensor.origin.inputs[0]
    return tensor.origin


def _wires(nodes: Sequence[Node]) -> list[Wire]:
    """Short wires take the inner lanes, so that few cross."""
    rows = {node: row for row, node in enumerate(nodes)}
    targets: dict[Node, list[int]] = {}
    for node, row in rows.items():
        for source in dict.fromkeys(map(_source, node.inputs)):
            if isinstance(source, Node):
                targets.setdefault(source, []).append(row)
    spans = [(rows.get(source, -1), found) for source, found in targets.items()]
    wires: list[Wire] = []
    for source, found in sorted(spans, key=lambda span: span[1][-1] - span[0]):
        taken = {w.lane for w in wires if w.source < found[-1] and source < w.targets[-1]}
        wires.append(Wire(source, found, next(n for n in itertools.count() if n not in taken)))
    return wires
