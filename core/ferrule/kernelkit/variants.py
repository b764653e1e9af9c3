"""For toolchains that compile ahead of time: the forms of each kernel, and which a launch takes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ferrule.errors import BackendError
from ferrule.kernelkit.kernel import Kernel
from ferrule.kernelkit.launch import Launch


@dataclass(frozen=True)
class Variant:
    threads: int
    constants: Mapping[str, int]
    """The `Constant` parameters that are fixed at compile time. The rest are passed at launch."""
    min_blocks: int = 1
    """Work groups that must fit one compute unit together, which limits a thread's registers."""


@dataclass(frozen=True, eq=False)
class Entry:
    """One variant of one kernel."""

    kernel: Kernel
    variant: Variant

    def __post_init__(self) -> None:
        known = {field.name for field in self.kernel.fields if field.kind == "Constant"}
        if unknown := ", ".join(sorted(self.variant.constants.keys() - known)):
            raise BackendError(f"Kernel {self.kernel.name} has no Constant {unknown}.")

    @functools.cached_property
    def name(self) -> str:
        fixed = (f"_{name}{value}" for name, value in self.variant.constants.items())
        return f"{self.kernel.name}_{self.variant.threads}{''.join(fixed)}"

    @functools.cached_property
    def passed(self) -> Sequence[int]:
        """The places of the kernel's fields that are neither `Shared` nor fixed."""
        return [
            place
            for place, field in enumerate(self.kernel.fields)
            if field.kind != "Shared" and field.name not in self.variant.constants
        ]


def entry_for(launch: Launch, entries: Iterable[Entry]) -> Entry:
    """Of those that fit, the one that fixes the most."""
    constants = launch.constants
    fitting = [
        entry
        for entry in entries
        if entry.kernel is launch.kernel
        and entry.variant.threads == launch.threads
        and entry.variant.constants.items() <= constants.items()
    ]
    if not fitting:
        raise BackendError(
            f"The kernel {launch.kernel.name} has no variant for {launch.threads} threads and "
            f"{constants}. This is a fault in its backend's rules."
        )
    return max(fitting, key=lambda entry: len(entry.variant.constants))
