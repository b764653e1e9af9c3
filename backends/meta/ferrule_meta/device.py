"""An open group: it shards each program, and has the members compile and run their graphs."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from ferrule.ir import I32, Array, Graph, Node, Tensor, Weight
from ferrule.plugin import Buffer, DeviceOptions, Need, Program, Session, Work
from ferrule_meta.buffer import GroupBuffer
from ferrule_meta.crew import Crew, Handle, Helper
from ferrule_meta.cuts import Ledger
from ferrule_meta.lineup import Lineup
from ferrule_meta.member import Member
from ferrule_meta.shard import Shard, input_name, state_name
from ferrule_meta.sharding import Sharded, shard


class GroupDevice:
    def __init__(
        self,
        lineup: Lineup,
        options: DeviceOptions,
        crew: Crew,
        local: Sequence[Member],
        release: Callable[[], None],
    ) -> None:
        """`local` are the members in this process, and `release` lets go of the crew."""
        self._lineup = lineup
        self._ledger = Ledger(lineup.shares)
        self._session = Handle(crew)
        self._release = release
        self._closed = False
        try:
            self._session.call("open", lineup.openings(options))
            others = lineup.devices if len(local) == crew.size else ()
            reached = self._session.call("reaches", [(others,)] * crew.size)
        except BaseException:
            with contextlib.suppress(Exception):  # The first error is the one to report.
                self.close()
            raise
        self._peers = {(to, by) for to, row in enumerate(reached) for by, x in enumerate(row) if x}
        self._asked: list[Session] = [member.held[self._session.key] for member in local]

    def declines(self, node: Node) -> str | None:
        """Members on other hosts are not asked. One that cannot run its graph says so later."""
        return next(filter(None, (session.declines(node) for session in self._asked)), None)

    def allocate(self, nbytes: int) -> GroupBuffer:
        return GroupBuffer(self._session, nbytes)

    def upload(self, weight: Weight, matrix: bool) -> Weight:
        """Only a program shows how it is cut, so members take their parts when one is compiled."""
        return weight

    def compile(self, program: Program) -> GroupExecutable:
        sharded = shard(program.graph, self._ledger, self._lineup.alike)
        orders = [
            (own, self._direct(at, own)) if own else None for at, own in enumerate(sharded.shards)
        ]
        task, done = self._session.make("compile", orders)
        members = zip(self._lineup.members, done, strict=True)
        work = [replace(each, device=member) for member, each in members if each]
        return GroupExecutable(program, sharded, task, work)

    def needs(self, graphs: Sequence[Graph], extents: Mapping[str, int]) -> list[Need]:
        ledger = copy.deepcopy(self._ledger)
        sharded = [shard(graph, ledger, self._lineup.alike).shards for graph in graphs]
        owned = ([own for each in sharded if (own := each[at])] for at in range(ledger.members))
        needs = self._session.call("need", [(shards, extents) for shards in owned])
        members = zip(self._lineup.members, needs, strict=True)
        return [replace(need, device=member) for member, need in members]

    def close(self) -> None:
        if self._closed or not self._session.crew.at_work:
            return
        self._closed, self._asked = True, []
        # The collector closes a dropped model in whichever thread is running.
        if isinstance(threading.current_thread(), Helper):
            threading.Thread(target=self._close, daemon=True).start()
        else:
            self._close()

    def _close(self) -> None:
        made = [handle.key for handle in self._session.made]
        try:
            self._session.call("close", [(made,)] * self._session.crew.size)
        finally:
            self._release()

    def _direct(self, sender: int, own: Shard) -> frozenset[str]:
        """The parts that need not pass through the host."""
        return frozenset(
            name
            for name, targets in own.targets.items()
            if name not in own.results and all((to, sender) in self._peers for to, _ in targets)
        )


class GroupExecutable:
    """The group's arena is in host memory, and holds only programs' inputs and outputs."""

    def __init__(
        self, program: Program, sharded: Sharded, task: Handle, work: Sequence[Work]
    ) -> None:
        graph = program.graph
        self.work = work
        self._task = task
        self._slots = program.slots
        self._dims = [dim.name for dim in graph.dims]
        self._inputs = {input_name(name): tensor for name, tensor in graph.inputs.items()}
        self._states = [(state_name(name), sharded.layouts[name]) for name in graph.states]
        self._outputs = [(graph.outputs[name], how) for name, how in sharded.results.items()]
        self._reads = [
            [name for name in own.graph.inputs if name in self._inputs] if own else None
            for own in sharded.shards
        ]

    def run(self, buffers: Sequence[Buffer], extents: Sequence[int]) -> None:
        arena, *pools = cast("Sequence[GroupBuffer]", buffers)
        memory, lengths = arena.on_host(), dict(zip(self._dims, extents, strict=True))

        def view(tensor: Tensor) -> Array:
            dtype = np.int32 if tensor.dtype is I32 else np.float32
            return np.ndarray(
                tensor.type.resolve(lengths), dtype, memory, self._slots[tensor].offset
            )

        states = {
            name: pool.on_members(layout)
            for (name, layout), pool in zip(self._states, pools, strict=True)
        }
        # Copied, since a run that is interrupted goes on for a while after the caller has left.
        given = {name: view(tensor).copy() for name, tensor in self._inputs.items()}
        orders = [
            None if names is None else (states, lengths, {name: given[name] for name in names})
            for names in self._reads
        ]
        outputs = self._task.call("run", orders)
        for tensor, result in self._outputs:
            result.gather(outputs, view(tensor))
