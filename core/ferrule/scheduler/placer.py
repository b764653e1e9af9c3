"""Decides where each node runs, and in what form. It asks devices, and allocates nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from ferrule.compiler.decompose import decompose_placed
from ferrule.compiler.fuse import fuse
from ferrule.compiler.place import place
from ferrule.compiler.prune import prune_rows
from ferrule.errors import BackendError
from ferrule.ir import Graph, Node, Weight
from ferrule.plugin import DeviceInfo
from ferrule.scheduler.outline import Outline, constants_read, cut_into_stages
from ferrule.scheduler.placement import Placement, remarks

Homes = Callable[[str, bool], DeviceInfo | None]
"""The device for a weight or a state, by its name and whether the op only looks rows up in it.
With None it goes to the main device, unless it is small enough to be copied wherever it is read."""

_SMALL_BYTES = 4096

_Where = dict[Node, DeviceInfo]
_Notes = list[tuple[str, str]]


class Placer(NamedTuple):
    main: DeviceInfo
    host: Callable[[], DeviceInfo]
    """Called only for a fallback, since finding the host loads every plugin."""
    homes: Homes
    declines: Callable[[DeviceInfo, Node], str | None]
    decoded: Callable[[Weight], Weight]
    strict: bool
    prunes: bool = True

    def outline(self, graph: Graph, exiled: Mapping[str, str]) -> Outline:
        """`exiled` has the states that earlier plans sent to the host, and why."""
        graph = prune_rows(graph) if self.prunes else graph
        while True:
            attempt = _Attempt(self, graph, exiled)
            # The ops on a state that moves are fused and decomposed anew, for the host.
            if not (stranded := attempt.stranded_states()):
                return attempt.finish()
            exiled = {**exiled, **stranded}


class _Attempt:
    """A graph that is fused, placed and decomposed for one choice of where the states live."""

    def __init__(self, placer: Placer, graph: Graph, exiled: Mapping[str, str]) -> None:
        self._placer = placer
        self._exiled = exiled
        self._unfused: _Notes = []
        self._decomposed: _Notes = []
        self._fallbacks: _Notes = []
        self._graph = fuse(graph, self._may_fuse)
        anchors = {node: self._anchors(node)[:1] for node in self._graph.nodes}
        used = _distinct([placer.main, *(device for found in anchors.values() for device in found)])
        self._where = place(self._graph, lambda node: anchors[node] or used)
        self._decompose()

    def stranded_states(self) -> dict[str, str]:
        """The states that cannot stay on their device, and why."""
        stranded: dict[str, str] = {}
        for node, device in self._where.items():
            homes = {name: self._state_home(name) for name in _states(node)}
            away = [name for name in homes if name not in self._exiled]
            if len(set(homes.values())) > 1:
                earlier = [self._exiled[name] for name in homes if name in self._exiled]
                reason = f"{node.op.name} also needs a state that is on another device"
                cause = earlier[0] if earlier else reason
            elif away and (reason := self._placer.declines(device, node) or ""):
                cause = f"{device.id} declines {node.op.name}: {reason}"
            else:
                continue
            if away:
                self._allow_fallback(device, node, reason)
            for name in away:
                stranded.setdefault(name, cause)
        return stranded

    def finish(self) -> Outline:
        self._fall_back()
        for node in self._graph.nodes:
            if causes := [self._exiled[name] for name in _states(node) if name in self._exiled]:
                self._fallbacks.append((node.op.name, f"its state is on the host, as {causes[0]}"))
        ops = Counter(device.id for device in self._where.values())
        return Outline(
            self._graph,
            cut_into_stages(self._graph, self._where.__getitem__),
            Placement(dict(ops), remarks(self._fallbacks), remarks(self._decomposed)),
            remarks(self._unfused),
            self._exiled,
        )

    def _state_home(self, name: str) -> DeviceInfo:
        placer = self._placer
        return placer.host() if name in self._exiled else placer.homes(name, False) or placer.main

    def _anchors(self, node: Node) -> list[DeviceInfo]:
        """The devices of its states, and then of its weights from the largest down."""
        found = [self._state_home(name) for name in _states(node)]
        for tensor, role in sorted(constants_read(node), key=lambda read: -read[0].type.nbytes):
            assert isinstance(tensor.origin, Weight)
            if home := self._placer.homes(tensor.origin.name, role == "table"):
                found.append(home)
            elif role == "matrix" or tensor.type.nbytes > _SMALL_BYTES:
                found.append(self._placer.main)
        return _distinct(found)

    def _may_fuse(self, node: Node) -> bool:
        device, *others = self._anchors(node) or [self._placer.main]
        reason = "its weights are on several devices" if others else None
        if reason := reason or self._placer.declines(device, node):
            self._unfused.append((node.op.name, reason))
        return not reason

    def _decompose(self) -> None:
        self._graph, self._where = decompose_placed(
            self._graph,
            self._where,
            self._placer.declines,
            self._placer.decoded,
            lambda node, reason: self._decomposed.append((node.op.name, reason)),
        )

    def _declined(self) -> _Where:
        declines = self._placer.declines
        return {node: device for node, device in self._where.items() if declines(device, node)}

    def _fall_back(self) -> None:
        """Sends declined primitives to the host, with the weightless neighbours that save a cut."""
        placer = self._placer
        if not (declined := self._declined()):
            return
        for node, device in declined.items():
            reason = str(placer.declines(device, node))
            self._allow_fallback(device, node, reason)
            self._fallbacks.append((node.op.name, reason))
        self._where.update(dict.fromkeys(declined, placer.host()))
        self._decompose()  # The host may need decoded weights.
        for node, host in self._declined().items():
            raise BackendError(
                f"{placer.main.id} cannot run {node}: {dict(self._fallbacks)[node.op.name]}. "
                f"Nor can the host: {placer.declines(host, node)}."
            )
        used = _distinct(self._where.values())

        def choices(node: Node) -> list[DeviceInfo]:
            others = [] if self._anchors(node) else used
            able = (device for device in others if not placer.declines(device, node))
            return _distinct([self._where[node], *able])

        self._where = place(self._graph, choices)

    def _allow_fallback(self, device: DeviceInfo, node: Node, reason: str) -> None:
        problem = f"{device.id} cannot run {node}: {reason}."
        if self._placer.strict:
            raise BackendError(f"{problem} strict=True forbids falling back to the host.")
        if device == self._placer.host():
            raise BackendError(f"{problem} It is the host, so there is nothing to fall back to.")


def _states(node: Node) -> list[str]:
    return [pool.name for tensor in node.inputs if (pool := tensor.pool)]


def _distinct(devices: Iterable[DeviceInfo]) -> list[DeviceInfo]:
    return list(dict.fromkeys(devices))
