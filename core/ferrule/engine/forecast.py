"""Tells in microseconds what a survey would measure, so that a fit needs few measurements."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ferrule.engine.cache import entry_bytes
from ferrule.engine.offload import current, layer_of, owner_of
from ferrule.engine.survey import Choice, Survey
from ferrule.ir import F32, Graph, Weight
from ferrule.plugin import DeviceInfo, GroupInfo, Need
from ferrule.scheduler.outline import constants_read


@dataclass
class _Load:
    """In bytes, as the file and the cache's type store them."""

    weights: float = 0
    states: float = 0


@dataclass(frozen=True)
class _Lesson:
    """What a device was measured to need for a load."""

    need: Need
    load: _Load


class Forecast:
    """It starts from stored sizes alone. Each measurement then teaches it how a device's weights
    and cache compare with those, and what else the device needs."""

    def __init__(self, survey: Survey, step: Graph) -> None:
        self._survey = survey
        self._layout = survey.layout()
        self._lessons: dict[str, _Lesson] = {}
        self._vacant: dict[str, Need] = {}
        self._pinned: dict[DeviceInfo, int] = defaultdict(int)
        self._ends: list[tuple[Weight, int]] = []
        """The weights outside the layers, and the end that reads them: 0 or -1."""
        offload, dtype = survey.offload, self._layout.dtype
        weights, experts = [0] * offload.layers, [0] * offload.layers
        roles: dict[Weight, set[str]] = defaultdict(set)
        drafts = survey.drafter.graphs(survey.drafter.layout(replace(self._layout, dtype=F32)))
        nodes = [node for graph in (step, *drafts) for node in graph.nodes]
        for tensor, role in itertools.chain.from_iterable(map(constants_read, nodes)):
            assert isinstance(tensor.origin, Weight)
            roles[tensor.origin].add(role)
        for weight, used in roles.items():
            if (name := owner_of(weight.name)) in offload.pinned:
                self._pinned[offload.pinned[name]] += weight.nbytes
            elif (layer := layer_of(name)) is not None and layer < offload.layers:
                weights[layer] += weight.nbytes
                experts[layer] += weight.nbytes * (name in offload.experts)
            else:
                self._ends += [(weight, 0 if role == "table" else -1) for role in used]
        seeing = survey.sight.checkpoint.tensors.values() if survey.sight else ()
        self._projector = sum(weight.nbytes for weight in seeing)
        entries = [Counter[str]() for _ in range(offload.layers)]
        for name, pool in step.states.items():
            entries[layer_of(name) or 0] += entry_bytes([pool], dtype)
        entries[-1] += entry_bytes(
            {n: x for g in drafts for n, x in g.states.items()}.values(), dtype
        )
        self._weights = [0, *itertools.accumulate(weights)]
        self._experts = [0, *itertools.accumulate(experts)]
        self._entries = [*itertools.accumulate(entries, initial=Counter[str]())]

    def learn(self, choice: Choice, needs: Sequence[Need]) -> None:
        loads = self._loads(choice)
        for need in needs:
            self._lessons[need.device] = _Lesson(need, loads.get(need.device, _Load()))

    def needs(self, choice: Choice) -> list[Need]:
        loads = self._loads(choice)
        for device, lesson in self._lessons.items():
            if lesson.load == _Load():  # It is needed for what falls back to it.
                loads.setdefault(device, _Load())
        return [self._need(device, load) for device, load in loads.items()]

    def _need(self, device: str, load: _Load) -> Need:
        lesson = self._lessons.get(device) or _Lesson(self._vacant[device], _Load())
        need = lesson.need
        weights = _scaled(need.weights, lesson.load.weights, load.weights)
        states = _scaled(need.states, lesson.load.states, load.states)
        return replace(need, weights=round(weights), states=round(states))

    def _loads(self, choice: Choice) -> dict[str, _Load]:
        """By device, with a group's shared among its members."""
        split, layout = choice.split, replace(self._layout, context=choice.context)
        runs = self._survey.offload.runs(split)
        ends = {(runs[end][0], weight) for weight, end in self._ends}  # A tied table may be one.
        parts = [(info, weight.nbytes, 0) for info, weight in ends]
        parts += [(current(info, split), nbytes, 0) for info, nbytes in self._pinned.items()]
        if self._projector:
            parts.append((self._survey.offload.mmproj(split), self._projector, 0))
        if self._experts[split.experts]:
            parts.append((self._survey.devices.registry.host(), self._experts[split.experts], 0))
        for info, span in runs:
            first, end = (self._experts[min(at, split.experts)] for at in (span.start, span.stop))
            weights = self._weights[span.stop] - self._weights[span.start] - (end - first)
            entries = self._entries[span.stop] - self._entries[span.start]
            each = sum(nbytes * layout.per_sequence(dim) for dim, nbytes in entries.items())
            parts.append((info, weights, each * layout.sequences))
        loads: dict[str, _Load] = defaultdict(_Load)
        for info, weights, states in parts:
            shares = info.shares if isinstance(info, GroupInfo) else (1,)
            for vacant, share in zip(self._survey.vacant(info), shares, strict=True):
                self._vacant[vacant.device] = vacant
                loads[vacant.device].weights += share * weights
                loads[vacant.device].states += share * states
        return loads


def _scaled(measured: float, then: float, now: float) -> float:
    return measured * now / then if then else measured + now
