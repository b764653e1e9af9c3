"""Finds the best split and context that fit: it forecasts, measures that choice, and learns."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ferrule.engine.forecast import Forecast
from ferrule.engine.offload import Split
from ferrule.engine.room import margin, reserve, spare
from ferrule.engine.survey import Choice, Survey
from ferrule.errors import BackendError
from ferrule.ir import Graph
from ferrule.plugin import DeviceInfo, GroupInfo, Need

LEAST_CONTEXT = 4096
_CONTEXT_STEP = 256
_PATIENCE = 4
"""After this many measurements any choice that fits will do, and forecasts grow ever warier."""


class Search:
    def __init__(self, survey: Survey, step: Graph) -> None:
        self._survey = survey
        self._forecast = Forecast(survey, step)
        self._wanted = survey.layout().context
        self._least = survey.options.context or min(self._wanted, LEAST_CONTEXT)
        self._asked_experts = survey.split(survey.devices.split, 0).experts
        self._measured: dict[Choice, list[Need]] = {}
        self._exact: set[Choice] = set()
        """The choices of which every plan was measured."""

    def run(self) -> tuple[Choice, list[Need]]:
        """The best choice that fits, or else the one that lacks least."""
        while True:
            choice = self._propose()
            if best := max(filter(self._fits, self._measured), key=_rank, default=None):
                hopeful = len(self._measured) < _PATIENCE and self._fits(choice)
                choice = choice if hopeful and _rank(choice) > _rank(best) else best
            if choice not in self._measured:
                self._measure(choice, every_plan=bool(self._exact))
            elif choice not in self._exact and any(map(_is_close, self._measured[choice])):
                self._measure(choice, every_plan=True)
            else:
                return choice, self._measured[choice]

    def _measure(self, choice: Choice, every_plan: bool) -> None:
        self._measured[choice] = self._survey.needs(choice, every_plan)
        self._forecast.learn(choice, self._measured[choice])
        if every_plan:
            self._exact.add(choice)

    def _needs(self, choice: Choice) -> list[Need]:
        if choice in self._measured:
            return self._measured[choice]
        needs = self._forecast.needs(choice)
        if (late := len(self._measured) - _PATIENCE) < 0:
            return needs
        return [replace(x, working=x.working + (x.total << late) // 100) for x in needs]

    def _missing(self, choice: Choice) -> int:
        """Weights beside a cache are paged only at the least context, as it pushes them out."""
        longer = choice.context > self._least
        left = (spare(x) if longer and x.states else margin(x) for x in self._needs(choice))
        return sum(max(-nbytes, 0) for nbytes in left)

    def _fits(self, choice: Choice) -> bool:
        return not self._missing(choice)

    def _propose(self) -> Choice:
        tried = []
        for split in self._splits():
            tried.append(choice := Choice(split, self._least))
            if self._fits(choice):
                whole = sum(split.counts) == self._survey.offload.offloaded
                whole &= split.experts == self._asked_experts
                return self._lengthened(split) if whole else choice
        return min(tried, key=self._missing)

    def _lengthened(self, split: Split) -> Choice:
        contexts = [*range(self._least, self._wanted, _CONTEXT_STEP), self._wanted]
        end = bisect.bisect(contexts, False, 1, key=lambda n: not self._fits(Choice(split, n)))
        return Choice(split, contexts[end - 1])

    def _splits(self) -> Iterator[Split]:
        """All that the user left open, best first."""
        survey = self._survey
        devices, layers = survey.devices.split, survey.offload.offloaded
        yield from self._sharings(devices, layers, self._asked_experts)
        for other in survey.devices.spares() if layers else ():
            devices = other, *devices  # The best device keeps the head.
            yield from self._sharings(devices, layers, self._asked_experts)
        if survey.offload.on_host or not self._has_host():
            return
        # A token reads few of its experts, so the host's slower memory costs least for them.
        experts = self._asked_experts
        if layers and survey.options.n_cpu_moe is None:
            for layer in sorted(set(survey.offload.experts.values())):
                yield from self._sharings(devices, layers, experts := layer + 1)
        if survey.options.gpu_layers is None:
            for fewer in reversed(range(layers)):
                yield from self._sharings(devices, fewer, experts if fewer else self._asked_experts)

    def _has_host(self) -> bool:
        try:
            return bool(self._survey.devices.registry.host())
        except BackendError:
            return False

    def _sharings(
        self, devices: tuple[DeviceInfo, ...], layers: int, experts: int
    ) -> Iterator[Split]:
        given = self._survey.devices
        yield (split := self._survey.split(devices, layers)._replace(experts=experts))
        if layers and len(devices) > 1 and not given.shares:
            yield self._packed(devices, layers, experts)
        if layers and given.regroup and (shares := self._shares_by_room(split)):
            yield split._replace(devices=(given.regroup(shares),))

    def _packed(self, devices: tuple[DeviceInfo, ...], layers: int, experts: int) -> Split:
        """Fills the devices from the last. What is left goes to one that is a host, if any is."""
        counts = [0] * len(devices)
        room = self._survey.offload.layers

        def overflows(at: int, count: int) -> bool:
            trial = [*counts[:at], count, *counts[at + 1 :]]
            # The layers before these are on the host for now, or if there is none, on the first.
            trial[0] += 0 if self._has_host() else room - sum(trial)
            members = {need.device for need in self._survey.vacant(devices[at])}
            needs = self._needs(Choice(Split(devices, tuple(trial), experts), self._least))
            return any(spare(need) < 0 for need in needs if need.device in members)

        for at in reversed(range(len(devices))):
            more = range(1, layers - sum(counts) + 1)
            counts[at] = bisect.bisect(more, False, key=partial(overflows, at))
        rest = next((at for at, info in enumerate(devices) if info.host), 0)
        counts[rest] += layers - sum(counts)
        return Split(devices, tuple(counts), experts)

    def _shares_by_room(self, split: Split) -> list[float] | None:
        """For a group's members, by how many times over each could hold its present part."""
        (group,) = split.devices
        assert isinstance(group, GroupInfo)
        if len(set(group.members)) == 1:
            return None
        needs = {need.device: need for need in self._forecast.needs(Choice(split, self._least))}
        parts = []
        for member, share in zip(group.members, group.shares, strict=True):
            held = max(needs[member].weights + needs[member].states, 1)
            parts.append(share * max(spare(needs[member]) + held, 1) / held)
        return [max(round(part / sum(parts), 2), 0.01) for part in parts]


def _rank(choice: Choice) -> tuple[int, ...]:
    devices, counts, experts = choice.split
    return sum(counts), -experts, -len(devices), choice.context


def _is_close(need: Need) -> bool:
    """Whether the plans that were left out could matter. They are smaller than the largest, so
    they can add only what their values pack worse, and their kernels' own scratch."""
    return margin(need) < max(need.working - reserve(need), 0)
