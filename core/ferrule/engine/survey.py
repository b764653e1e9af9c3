"""Measures what a model would take of its devices, for any split and context."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ferrule.engine.cache import CacheLayout, cache_layout
from ferrule.engine.devices import Devices
from ferrule.engine.drafting.drafter import Drafter
from ferrule.engine.graphs import can_select, step_graph
from ferrule.engine.offload import Offload, Split
from ferrule.engine.options import LoadOptions
from ferrule.engine.projectors import Sight
from ferrule.engine.runner import plan_keys
from ferrule.nn import Encoder
from ferrule.plugin import DeviceInfo, Need
from ferrule.scheduler import Scheduler
from ferrule.scheduler.outline import Outline


class Choice(NamedTuple):
    split: Split
    context: int


class Survey:
    """It allocates nothing, and the devices that it opens are those that the model then runs on.
    Its owner closes `scheduler`."""

    def __init__(
        self,
        devices: Devices,
        network: Encoder,
        drafter: Drafter,
        offload: Offload,
        options: LoadOptions,
        sight: Sight | None = None,
    ) -> None:
        self.sight = sight
        self.devices = devices
        self.offload = offload
        self.options = options
        self.network = network
        self.drafter = drafter
        self._vacant: dict[str, Sequence[Need]] = {}
        # Free memory is not known yet, and matters only to which device is opened first.
        shares = devices.shares or [1] * len(devices.split)
        guess = Split.shared(devices.split, shares, offload.offloaded)
        main, advice = offload.runs(guess)[-1][0], _advice(offload, guess)
        self.scheduler = Scheduler(
            devices.registry, main, options.for_devices, options.strict, advice=advice
        )

    def layout(self, context: int | None = None) -> CacheLayout:
        """By default, at the context that the user or the model asks for."""
        layout = cache_layout(
            self.network, self.options, self.drafter.n_max, self.sight.width if self.sight else 0
        )
        return replace(layout, context=context) if context else layout

    def vacant(self, info: DeviceInfo) -> Sequence[Need]:
        """A need of nothing for the device, or for each member of a group."""
        if info.id not in self._vacant:
            self._vacant[info.id] = self.scheduler.vacant(info)
        return self._vacant[info.id]

    def split(self, devices: tuple[DeviceInfo, ...], layers: int) -> Split:
        """By the user's shares, or else in proportion to free memory."""
        shares = self.devices.shares
        if not shares and len(devices) > 1 and layers:
            frees = ({need.device: need.free for need in self.vacant(info)} for info in devices)
            shares = [max(sum(free.values()), 1) for free in frees]
        split = Split.shared(devices, shares or [1] * len(devices), layers)
        return split._replace(experts=min(self.options.n_cpu_moe or 0, self.offload.layers))

    def needs(self, choice: Choice, every_plan: bool = True) -> list[Need]:
        """With every sequence's context full. If not of every plan, then of the smallest and the
        largest, which takes a quarter of the time."""
        self._move(choice.split)
        network, layout, scheduler = self.network, self.layout(choice.context), self.scheduler
        keys = plan_keys(layout.chunk)
        if not every_plan:
            largest = (max(key for key in keys if key[2] == selects) for selects in (False, True))
            keys = sorted({keys[0], *largest})
        graphs = [
            step_graph(network, layout, tokens, rows, selects, self.drafter.tap)
            for tokens, rows, selects in keys
            if not selects or can_select(network, layout, scheduler, rows)
        ]
        extents, own = layout.extents(graphs[0]), self.drafter.layout(layout)
        for graph in self.drafter.graphs(own, scheduler):
            graphs.append(graph)
            extents |= own.extents(graph)
        return scheduler.needs([*scheduler.outline(*graphs), *self.seeing(choice.split)], extents)

    def seeing(self, split: Split) -> list[Outline]:
        """Of the projector's largest runs."""
        graphs = self.sight.largest.values() if self.sight else ()
        return self.scheduler.outline(*graphs, on=self.offload.mmproj(split))

    def settle(self, split: Split) -> None:
        """Readies the scheduler for plans."""
        self._move(split)
        self.scheduler.keep_only(self.offload.used(split))

    def _move(self, split: Split) -> None:
        offload = self.offload
        main = offload.runs(split)[-1][0]
        self.scheduler.move(main, offload.homes(split), _advice(offload, split))


def _advice(offload: Offload, split: Split) -> Callable[[DeviceInfo], str]:
    return lambda info: offload.advice(split, info.host)
