"""Which devices a group has, and what each gets of the work and of the machine that it is on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ferrule.plugin import DeviceInfo, DeviceOptions, GroupInfo, Host, InputError
from ferrule_meta.system import Seat

NAME = "meta"
MAX_MEMBERS = 256


def find(host: Host, request: str, turn: int) -> DeviceInfo:
    """The members of one machine that ask for a backend take its devices in turn."""
    best = host.select(request)
    if isinstance(best, GroupInfo):
        raise InputError(f"{request} is a group, so it cannot be a member of one.")
    if ":" in request or not turn:
        return best
    alike = siblings(host, best)
    return alike[turn % len(alike)]


def siblings(host: Host, info: DeviceInfo) -> list[DeviceInfo]:
    """The devices of its backend that are of its class: an integrated GPU would slow the rest."""
    if info.host or info.software:
        return [info]
    kind = info.backend, info.priority, info.software
    return [each for each in host.devices() if (each.backend, each.priority, each.software) == kind]


@dataclass(frozen=True)
class Lineup(GroupInfo):
    devices: tuple[DeviceInfo, ...] = ()
    seats: tuple[Seat, ...] = ()

    @property
    def alike(self) -> bool:
        """Whether all the members run the same kernels on the same kind of hardware."""
        return len({(info.backend, info.name) for info in self.devices}) == 1

    def openings(self, options: DeviceOptions) -> list[tuple[DeviceInfo, DeviceOptions]]:
        """`threads` is for a whole machine, so the members that compute on its cores divide it."""
        places = list(zip(self.devices, self.seats, strict=True))
        openings = []
        for info, seat in places:
            hosts = sum(other.host and at.machine == seat.machine for other, at in places)
            threads = options.threads
            if threads and info.host:
                threads = max(1, threads // hosts)
            tenants = options.tenants * places.count((info, seat))
            openings.append((info, replace(options, threads=threads, tenants=tenants)))
        return openings


def line_up(
    index: int, devices: Sequence[DeviceInfo], seats: Sequence[Seat], shares: Sequence[float]
) -> Lineup:
    if len(devices) > MAX_MEMBERS:
        raise InputError(f"A group has at most {MAX_MEMBERS} members, not {len(devices):,}.")
    shares = shares or [1] * len(devices)
    if len(shares) != len(devices):
        raise InputError(
            f"tensor_split has {len(shares)} shares, and there are {len(devices)} members. "
            "Give one for each."
        )
    members = [
        info.id if seat.machine == seats[0].machine else f"{info.id}@{seat.machine}"
        for info, seat in zip(devices, seats, strict=True)
    ]
    return Lineup(
        NAME,
        index,
        f"Tensor parallel over {', '.join(members)}",
        sum({member: info.memory for member, info in zip(members, devices, strict=True)}.values()),
        software=any(info.software for info in devices),
        members=tuple(members),
        shares=tuple(share / sum(shares) for share in shares),
        devices=tuple(devices),
        seats=tuple(seats),
    )
