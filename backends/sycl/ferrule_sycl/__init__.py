"""Ferrule's SYCL backend: kernelkit's launcher and long tail, and SYCL C++ for the hot ops."""

from ferrule.plugin import Backend, hookimpl
from ferrule_sycl.backend import SyclBackend


@hookimpl
def ferrule_backend() -> Backend:
    return SyclBackend()
