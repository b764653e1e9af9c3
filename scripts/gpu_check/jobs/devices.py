"""With no argument, names the backends. With one, says what `ferrule devices` does of that one."""

import ctypes
import sys
from dataclasses import asdict
from importlib.metadata import entry_points

from ferrule.cli.devices import survey
from ferrule.scheduler import registry
from scripts.gpu_check.processes import emit


def emulated() -> bool:
    """The CUDA backend takes the tests' stand-in driver for a real one, as it is meant to."""
    return hasattr(ctypes.CDLL("libcuda.so.1"), "emulation_configure")


def describe(backend: str) -> None:
    entries = entry_points(group=registry.ENTRY_POINT, name=backend)
    found, unavailable = survey(registry.Registry(entries))
    devices = [{"id": info.id, **asdict(info)} for info in found]
    if backend == "cuda" and found and emulated():
        devices = [device | {"software": True} for device in devices]
    emit(devices=devices, unavailable=unavailable)


if __name__ == "__main__":
    if sys.argv[1:]:
        describe(sys.argv[1])
    else:
        emit(backends=registry.installed().names())
