"""The facts about a model's plans, as the tables that both the text and the page show."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ferrule.cli.explanation import memory
from ferrule.cli.terminal import size
from ferrule.compiler.fuse import FUSIONS
from ferrule.engine.fit import Fit
from ferrule.engine.graphs import can_select, step_graph
from ferrule.engine.offload import layer_of
from ferrule.ir import Node, Tensor, Weight
from ferrule.nn import Network
from ferrule.plugin import DeviceInfo
from ferrule.scheduler.outline import Outline, Stage
from ferrule.weights import Checkpoint

Row = tuple[str, ...]


@dataclass(frozen=True)
class Table:
    header: Row
    rows: Sequence[Row]


@dataclass(frozen=True)
class PlanReport:
    name: str
    title: str
    outline: Outline
    stages: Table
    transfers: Table
    fusions: Table
    remarks: Table


@dataclass(frozen=True)
class Report:
    name: str
    facts: Table
    devices: Sequence[DeviceInfo]
    memory: Table
    plans: Sequence[PlanReport]


def explain(checkpoint: Checkpoint, fitted: Fit) -> Report:
    """Allocates nothing on any device, so it also explains a model that does not fit."""
    network, scheduler = fitted.network, fitted.scheduler
    layout = fitted.survey.layout(fitted.choice.context)
    tokens = {"decode": 1, "prefill": layout.chunk}
    if not isinstance(network, Network):
        del tokens["decode"]
    selects = can_select(network, layout, scheduler, 1)
    graphs = (step_graph(network, layout, count, 1, selects) for count in tokens.values())
    outlines = scheduler.outline(*graphs)
    plans = [
        _plan(name, f"{'up to ' * (count > 1)}{counted(count, 'token')}", outline)
        for (name, count), outline in zip(tokens.items(), outlines, strict=True)
    ]
    for number, outline in enumerate(runs := fitted.survey.seeing(fitted.choice.split), 1):
        rows = counted(math.prod(outline.graph.outputs["rows"].type.bounds[:-1]), "row")
        plans.append(_plan("projector" + f"-{number}" * (len(runs) > 1), f"up to {rows}", outline))
    devices = list(dict.fromkeys(stage.device for plan in plans for stage in plan.outline.stages))
    facts = [
        ("model", str(checkpoint.path)),
        ("architecture", f"{checkpoint.metadata['general.architecture']}, {checkpoint.file_type}"),
        *memory.facts(fitted),
        *((device.id, f"{device.name}, {size(device.memory)}") for device in devices),
    ]
    return Report(
        str(checkpoint.metadata.get("general.name") or checkpoint.path.name),
        Table((), facts),
        devices,
        Table(memory.HEADER, memory.rows(fitted)),
        plans,
    )


def stored(node: Node) -> list[Tensor]:
    """The named weights and the states that it works on."""
    return [tensor for tensor in node.inputs if stored_name(tensor)]


def stored_name(tensor: Tensor) -> str:
    if pool := tensor.pool:
        return pool.name
    return tensor.origin.name if isinstance(tensor.origin, Weight) else ""


def layers(node: Node) -> list[int]:
    return [n for tensor in stored(node) if (n := layer_of(stored_name(tensor))) is not None]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _plan(name: str, extent: str, outline: Outline) -> PlanReport:
    stages = list(enumerate(outline.stages, 1))
    fusions = Counter(
        (node.op, stage.device.id)
        for stage in outline.stages
        for node in stage.graph.nodes
        if node.op.name in FUSIONS
    )
    remarks = {
        "on the host": outline.placement.fallbacks,
        "decomposed": outline.placement.decomposed,
        "not fused": outline.unfused,
    }
    shape = f"{counted(len(outline.graph.nodes), 'op')} in {counted(len(stages), 'stage')}"
    return PlanReport(
        name,
        f"{name.capitalize()}: {extent}, {shape}",
        outline,
        Table(
            ("stage", "device", "layers", "ops", "written", "read back"),
            [(str(number), *_stage(stage)) for number, stage in stages],
        ),
        Table(("stage", "value", "from", "to", "type", "size"), list(_transfers(outline))),
        Table(
            ("fusion", "device", "count", "what it is"),
            [(op.name, device, str(n), op.__doc__ or "") for (op, device), n in fusions.items()],
        ),
        Table(
            ("outcome", "op", "count", "reason"),
            [
                (outcome, remark.op, str(remark.count), remark.reason)
                for outcome, found in remarks.items()
                for remark in found
            ],
        ),
    )


def _stage(stage: Stage) -> Row:
    graph = stage.graph
    numbers = sorted({number for node in graph.nodes for number in layers(node)})
    span = " to ".join(map(str, dict.fromkeys(numbers[:1] + numbers[-1:]))) or "none"
    copies = [graph.inputs[x] for x in stage.writes], [graph.outputs[x] for x in stage.reads]
    totals = (
        f"{counted(len(values), 'value')}, {size(sum(x.type.nbytes for x in values))}"
        for values in copies
    )
    return stage.device.id, span, str(len(graph.nodes)), *totals


def _transfers(outline: Outline) -> Iterator[Row]:
    """The values that pass from one device to another, by the stage that they arrive for."""
    makers: dict[str, tuple[DeviceInfo, Tensor]] = {}
    for number, stage in enumerate(outline.stages, 1):
        for name in stage.writes:
            if name in makers:
                source, value = makers[name]
                assert isinstance(value.origin, Node)
                label = f"{name}, from {value.origin.op.name}"
                route = source.id, stage.device.id
                yield str(number), label, *route, repr(value.type), size(value.type.nbytes)
        makers.update((name, (stage.device, x)) for name, x in stage.graph.outputs.items())
