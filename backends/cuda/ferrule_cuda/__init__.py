"""Ferrule's CUDA backend: kernelkit's launcher and long tail, and CUDA C++ for the hot ops."""

from ferrule.plugin import Backend, hookimpl
from ferrule_cuda.backend import CudaBackend


@hookimpl
def ferrule_backend() -> Backend:
    return CudaBackend()
