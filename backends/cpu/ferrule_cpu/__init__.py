"""Ferrule's CPU backend: a native plan executor, with kernels chosen from the CPU's features."""

from ferrule.plugin import Backend, hookimpl
from ferrule_cpu.backend import CpuBackend


@hookimpl
def ferrule_backend() -> Backend:
    return CpuBackend()
