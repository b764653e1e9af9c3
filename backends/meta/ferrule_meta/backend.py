"""The meta backend as Ferrule's registry sees it: no device of its own, and groups on demand."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from ferrule.plugin import DeviceInfo, DeviceOptions, GroupInfo, Host, InputError
from ferrule_meta.lineup import NAME, Lineup, find, line_up, siblings
from ferrule_meta.system import seat

if TYPE_CHECKING:
    from ferrule_meta.device import GroupDevice


class MetaBackend:
    """`backend="auto"` loads every plugin, so the rest is imported only for a group."""

    name = NAME
    api_version = 1

    def __init__(self, host: Host) -> None:
        self._host = host

    def devices(self) -> list[DeviceInfo]:
        return []

    def group(self, index: int, members: Sequence[str], shares: Sequence[float]) -> GroupInfo:
        host = self._host
        if not _launched():
            devices = [
                find(host, request, members[:at].count(request))
                for at, request in enumerate(members)
            ]
            devices = devices or siblings(host, host.select("auto"))
            return line_up(index, devices, [seat()] * len(devices), shares)

        from ferrule_meta.mpi.job import join

        crew, _ = join(host)
        if len(members) not in (0, 1, crew.size):
            raise InputError(
                f"devices has {len(members)} entries, and the job has {crew.size} ranks. Each rank "
                "is one member: give a device for each, or one for all."
            )
        requests = list(members or ["auto"]) * (crew.size // max(len(members), 1))
        seats = crew.call("seat", [()] * crew.size)
        asks = [(request, at.machine) for request, at in zip(requests, seats, strict=True)]
        turns = [(ask[0], asks[:rank].count(ask)) for rank, ask in enumerate(asks)]
        return line_up(index, crew.call("find", turns), seats, shares)

    def open(self, info: DeviceInfo, options: DeviceOptions) -> GroupDevice:
        from ferrule_meta.device import GroupDevice
        from ferrule_meta.threads import local_crew

        lineup = cast(Lineup, info)
        if not _launched():
            crew, members = local_crew(self._host, len(lineup.devices))
            return GroupDevice(lineup, options, crew, members, crew.dismiss)

        from ferrule_meta.mpi.job import join

        crew, first = join(self._host)
        return GroupDevice(lineup, options, crew, [first], lambda: None)


def _launched() -> bool:
    """Whether it is one of several ranks, by what MPICH's, Open MPI's and PMIx launchers set."""
    size = os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE")
    return size != "1" if size else "PMIX_RANK" in os.environ
