"""One member: what it holds for the caller, under the caller's keys, and what it does on order."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ferrule.ir import Array
from ferrule.plugin import DeviceInfo, DeviceOptions, Host, Need, Task, Work
from ferrule_meta.lineup import find
from ferrule_meta.mailbox import Abandoned, Link, Mailbox
from ferrule_meta.shard import Shard
from ferrule_meta.system import Seat, seat


class Order(NamedTuple):
    method: str
    arguments: tuple[Any, ...] | None
    """None if this member has nothing to do."""
    dropped: Sequence[int]
    """The keys that the caller has let go since its last order."""


class _Compiled(NamedTuple):
    shard: Shard
    task: Task
    direct: Collection[str]


class Member:
    def __init__(self, host: Host, link: Link) -> None:
        self.link = link
        self.held: dict[int, Any] = {}
        self._host = host

    def obey(self, order: Order) -> Any:
        """Gives the result, or the exception."""
        self.link.cancelled = False
        for key in order.dropped:
            self.held.pop(key, None)
        try:
            return (
                None if order.arguments is None else getattr(self, order.method)(*order.arguments)
            )
        except Abandoned:
            return Abandoned()  # With no traceback, which would hold buffers if nobody is waiting.
        except BaseException as error:  # A plugin may raise anything, and the caller is waiting.
            return error

    def seat(self) -> Seat:
        return seat()

    def find(self, request: str, turn: int) -> DeviceInfo:
        return find(self._host, request, turn)

    def open(self, key: int, info: DeviceInfo, options: DeviceOptions) -> None:
        self.held[key] = self._host.session(info, options)

    def close(self, key: int, made: Sequence[int]) -> None:
        for each in made:
            self.held.pop(each, None)
        if session := self.held.pop(key, None):
            session.close()

    def reaches(self, key: int, others: Sequence[DeviceInfo]) -> list[bool]:
        return [self.held[key].reaches(other) for other in others]

    def need(self, key: int, shards: Sequence[Shard], extents: Mapping[str, int]) -> Need:
        need: Need = self.held[key].need([(each.graph, each.late) for each in shards], extents)
        return need

    def allocate(self, key: int, made: int, nbytes: int) -> None:
        self.held[made] = self.held[key].allocate(nbytes)

    def write(self, key: int, offset: int, data: Array) -> None:
        self.held[key].write(offset, data)

    def read(self, key: int, offset: int, nbytes: int) -> Array:
        data = np.empty(nbytes, np.uint8)
        self.held[key].read(offset, data)
        return data

    def copy(self, key: int, source: int, nbytes: int) -> None:
        self.write(key, 0, self.read(source, 0, nbytes))

    def compile(self, key: int, made: int, shard: Shard, direct: Collection[str]) -> Work:
        task: Task = self.held[key].compile(shard.graph, shard.late)
        self.held[made] = _Compiled(shard, task, direct)
        return task.work

    def run(
        self,
        key: int,
        states: Mapping[str, int],
        extents: Mapping[str, int],
        given: Mapping[str, Array],
    ) -> dict[str, Array]:
        shard, task, direct = self.held[key]
        with contextlib.closing(Mailbox(shard, direct, self.link, given, extents)) as mail:
            task.run({name: self.held[state] for name, state in states.items()}, extents, mail)
        return mail.results
