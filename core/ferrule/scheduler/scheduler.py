"""Turns graphs into plans on one or more devices, with the host as the fallback, and keeps them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Self

from ferrule.compiler.decompose import decode_weight
from ferrule.errors import BackendError, DeviceLostError, InputError, OutOfMemoryError
from ferrule.ir import Array, Dim, Graph, Weight
from ferrule.plugin import DeviceInfo, DeviceOptions, Need
from ferrule.scheduler.failures import Blame, unpin
from ferrule.scheduler.needs import merged, needs_of
from ferrule.scheduler.outline import Outline, Stage
from ferrule.scheduler.placement import Placement, combined
from ferrule.scheduler.placer import Homes, Placer
from ferrule.scheduler.plan import CompiledStage, Plan
from ferrule.scheduler.registry import Registry
from ferrule.scheduler.residence import Residence

if TYPE_CHECKING:
    from ferrule.scheduler.trace import Trace


class Scheduler:
    """Not thread-safe: its owner holds a `Guard`. A `plan` or a `grow` that runs out of memory
    leaves all as it was."""

    def __init__(
        self,
        registry: Registry,
        info: DeviceInfo,
        options: DeviceOptions,
        strict: bool = False,
        homes: Homes = lambda name, looked_up: None,
        advice: Callable[[DeviceInfo], str] = lambda info: "",
    ) -> None:
        """`info` is the main device. `advice` says what to do when a device is out of memory."""
        self.trace: Trace | None = None
        """While it is set, runs are timed into it."""
        self.compiled = 0
        """How many plans it has made."""
        self._registry = registry
        self._main = info
        self._options = options
        self._strict = strict
        self._homes = homes
        self._advice = advice
        self._residences: dict[DeviceInfo, Residence] = {}
        self._plans: dict[Hashable, Plan] = {}
        self._placements: dict[Hashable, Placement] = {}
        self._pool_extents: dict[str, int] = {}
        self._pool_dims: dict[str, Dim] = {}
        self._exiled: Mapping[str, str] = {}
        self._decoded: dict[Weight, Weight] = {}
        self._lost = ""
        self._closed = False
        with self._watched():
            self._residence(info)

    @property
    def placement(self) -> Placement:
        """That of the first plan, with the remarks of all."""
        return combined(list(self._placements.values()))

    def check(self) -> None:
        if self._lost:
            raise DeviceLostError(self._lost)

    def outline(self, *graphs: Graph, on: DeviceInfo | None = None) -> list[Outline]:
        """What the plans of these graphs would be together. No device allocates anything.

        `on` is a device for all their weights, whatever homes their names have.
        """
        main = on or self._main
        with self._watched():
            placer = Placer(
                main,
                self._registry.host,
                (lambda name, looked_up: None) if on else self._homes,
                lambda info, node: self._residence(info).declines(node),
                self._decode,
                self._strict,
                # Pruning parts a norm from its products, which on a GPU changes the rounding.
                prunes=main.host or not self._options.deterministic,
            )
            exiled = self._exiled
            while True:
                outlines = []
                for graph in graphs:
                    outlines.append(placer.outline(graph, exiled))
                    exiled = outlines[-1].exiled
                if all(outline.exiled == exiled for outline in outlines):
                    return outlines

    def needs(self, outlines: Sequence[Outline], extents: Mapping[str, int]) -> list[Need]:
        """What these plans would take of each device together, with states of these lengths."""
        grouped: dict[DeviceInfo, list[list[Stage]]] = {}
        for outline in outlines:
            for info, stages in outline.stages_by_device().items():
                grouped.setdefault(info, []).append(stages)
        with self._watched():
            return merged(
                need
                for info, plans in grouped.items()
                for need in needs_of(self._residence(info), plans, extents)
            )

    def vacant(self, info: DeviceInfo) -> Sequence[Need]:
        """A need of nothing for the device, or for each member of a group."""
        with self._watched():
            return needs_of(self._residence(info), [], {})

    def move(self, main: DeviceInfo, homes: Homes, advice: Callable[[DeviceInfo], str]) -> None:
        """Until it has a plan it can be given other homes, and its devices stay open."""
        assert not self._plans
        self._main, self._homes, self._advice = main, homes, advice
        with self._watched():  # A group that has new shares takes the place of the old one.
            self._close([info for info in self._residences if info.id == main.id and info != main])
        for info, residence in self._residences.items():
            residence.blame = Blame(info, advice(info))

    def keep_only(self, used: Collection[DeviceInfo]) -> None:
        """Gives back what only the homes that were turned down needed."""
        with self._watched():
            self._close([info for info in self._residences if info not in used])
        for weight in list(self._decoded):
            if (self._homes(weight.name, False) or self._main).host:
                del self._decoded[weight]

    def plan(self, key: Hashable, build: Callable[[], Graph], on: DeviceInfo | None = None) -> Plan:
        """The plan for `key`. `build` is called only the first time, or if a later plan has sent
        one of its states to the host, which drops it."""
        if self._lost or key not in self._plans:
            with self._watched():
                self._plans[key] = self._compile(build(), on)
            self._placements[key] = self._plans[key].placement
            self.compiled += 1
        return self._plans[key]

    def run(self, plan: Plan, inputs: Mapping[str, Array]) -> dict[str, Array]:
        if self._lost:  # This is `_watched`, without the calls that it would add to every step.
            raise DeviceLostError(self._lost)
        try:
            return plan.run(inputs, self._pool_extents, self.trace)
        except BaseException as error:
            self._failed(error)
            raise

    def read_state(self, name: str, offset: int, data: Array) -> None:
        with self._watched():
            self._holder(name).read(name, offset, data)

    def write_state(self, name: str, offset: int, data: Array) -> None:
        with self._watched():
            self._holder(name).write(name, offset, data)

    def grow(self, dim: str, extent: int, wary: bool = False) -> None:
        """Lengthens the states whose first axis is `dim`, keeping their values and all plans.

        A state that is never grown has the length of its limit. The host promises memory that it
        does not have, so if `wary` it is held to what is free.
        """
        extents = {**self._pool_extents, dim: extent}
        with self._watched(), contextlib.ExitStack() as growth:
            if dim in self._pool_dims:
                _check_extent(self._pool_dims[dim], extent)
            for residence in self._residences.values():
                growth.enter_context(residence.growing(extents, wary))
        self._pool_extents = extents

    def shrink(self, dim: str, extent: int) -> None:
        """Drops the ends of those states. They have the new length even if it fails."""
        self._pool_extents = {**self._pool_extents, dim: extent}
        with self._watched():
            for residence in self._residences.values():
                residence.shrink(self._pool_extents)

    def close(self) -> None:
        self._closed = True
        while self._plans:
            self._plans.popitem()[1].close()
        self._decoded.clear()
        self.trace = None
        try:
            self._close(list(self._residences))
        except BackendError as error:
            unpin(error)
            if not self._lost:
                raise

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[Self]:
        """For setting up on it, after which it has an owner."""
        try:
            yield self
        except BaseException:
            with contextlib.suppress(BackendError):  # The first error is the one to report.
                self.close()
            raise

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        self.check()
        try:
            yield
        except BaseException as error:
            self._failed(error)
            raise

    def _failed(self, error: BaseException) -> None:
        unpin(error)
        if isinstance(error, DeviceLostError):
            self._lost = str(error)

    def _holder(self, state: str) -> Residence:
        return next(residence for residence in self._residences.values() if residence.holds(state))

    def _residence(self, info: DeviceInfo) -> Residence:
        if info not in self._residences:
            if self._closed:
                raise BackendError("This scheduler is closed.")
            advice = self._advice(info)
            with Blame(info, advice).during("opening"):
                device = self._registry.open(info, self._options)
            self._residences[info] = Residence(info, device, advice, self._options.unfused)
        return self._residences[info]

    def _close(self, infos: Sequence[DeviceInfo]) -> None:
        with contextlib.ExitStack() as devices:  # One that fails leaves no other open.
            for info in infos:
                devices.callback(self._residences.pop(info).close)

    def _decode(self, weight: Weight) -> Weight:
        if weight not in self._decoded:
            try:
                self._decoded[weight] = decode_weight(weight)
            except MemoryError:
                raise OutOfMemoryError(
                    f"The host ran out of memory while decoding {weight.name} to f32 for a device "
                    f"that declines {weight.dtype}. {self._advice(self._main)}".rstrip()
                ) from None
        return self._decoded[weight]

    def _compile(self, graph: Graph, on: DeviceInfo | None) -> Plan:
        decoded = dict(self._decoded)
        try:
            (outline,) = self.outline(graph, on=on)
            dims = {dim.name: dim for x in outline.graph.states.values() if (dim := x.type.dim)}
            extents = {name: dim.limit for name, dim in dims.items()} | self._pool_extents
            for name, dim in dims.items():
                _check_extent(dim, extents[name])
            leaving = {
                name: residence
                for name in outline.exiled.keys() - self._exiled.keys()
                for residence in self._residences.values()
                if residence.holds(name) and residence.info != self._registry.host()
            }
            plan = self._load(outline, extents, leaving)
        except BaseException:
            self._decoded = decoded
            raise
        self._pool_extents, self._exiled = extents, outline.exiled
        self._pool_dims.update(dims)
        for key in [key for key, old in self._plans.items() if old.states & leaving.keys()]:
            self._plans.pop(key).close()
        for name, residence in leaving.items():
            residence.drop_pool(name)
        return plan

    def _load(
        self, outline: Outline, extents: Mapping[str, int], leaving: Mapping[str, Residence]
    ) -> Plan:
        """`leaving` has the states that this plan sends to the host, and where they are now."""
        with contextlib.ExitStack() as undo:
            for residence in self._residences.values():
                undo.enter_context(residence.all_or_nothing())
            for name, source in leaving.items():
                self._residence(self._registry.host()).adopt_pool(name, source)
            uploaded = {}
            for info, stages in outline.stages_by_device().items():
                residence = self._residence(info)
                residence.reserve_arena(max(stage.memory.arena_bytes for stage in stages))
                for stage in stages:
                    for name, tensor in stage.graph.states.items():
                        residence.declare_pool(name, tensor.type, extents)
                uploaded[info] = residence.upload(*(stage.graph for stage in stages))
            compiled = []
            for stage in outline.stages:
                residence = self._residence(stage.device)
                compiled.append(CompiledStage(residence, stage, uploaded[stage.device]))
            return Plan(outline, compiled)


def _check_extent(dim: Dim, extent: int) -> None:
    if not 0 <= extent <= dim.limit:
        raise InputError(f"A state's length {dim} cannot be {extent:,}.")
