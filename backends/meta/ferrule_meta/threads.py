"""Members in this process, each on a thread of its own."""

from __future__ import annotations

import time
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

from ferrule.ir import DType
from ferrule.plugin import Host
from ferrule_meta.crew import Crew, Worker
from ferrule_meta.member import Member, Order
from ferrule_meta.system import yield_core

_POLL_SECONDS = 1e-3
"""A core that has gone to sleep is slow to start again."""


def local_crew(host: Host, size: int) -> tuple[Crew, list[Member]]:
    inboxes = [SimpleQueue[tuple[int, object]]() for _ in range(size)]
    members = [Member(host, _Link(inboxes, at)) for at in range(size)]
    return Crew(members[0], [_Peer(member) for member in members[1:]]), members


class _Link:
    """Passes the parts themselves: arrays in host memory, or a device's loans."""

    def __init__(self, inboxes: Sequence[SimpleQueue[tuple[int, object]]], own: int) -> None:
        self.cancelled = False
        self._inboxes = inboxes
        self._inbox = inboxes[own]
        self._early: dict[int, object] = {}

    def send(self, receiver: int, tag: int, part: object) -> None:
        self._inboxes[receiver].put((tag, part))

    def receive(self, sender: int, tag: int, dtype: DType, shape: tuple[int, ...]) -> object:
        while tag not in self._early:
            if len(self._inboxes) == 2:  # More would keep the GIL from the one that they wait for.
                until = time.monotonic() + _POLL_SECONDS
                while self._inbox.empty() and time.monotonic() < until:
                    yield_core()
            came, part = self._inbox.get()
            self._early[came] = part
        return self._early.pop(tag)

    def flush(self) -> None:
        """A part lives for as long as anyone has it."""


class _Peer:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._worker = Worker()
        self._outcomes: SimpleQueue[Any] = SimpleQueue()

    def start(self, order: Order) -> None:
        self._worker.submit(lambda: self._outcomes.put(self._member.obey(order)))

    def finish(self) -> Any:
        return self._outcomes.get()

    def dismiss(self) -> None:
        self._worker.stop()
