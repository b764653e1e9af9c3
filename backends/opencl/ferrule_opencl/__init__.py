"""Ferrule's OpenCL backend: kernelkit's launcher and long tail, and OpenCL C for the hot ops."""

from ferrule.plugin import Backend, hookimpl
from ferrule_opencl.backend import OpenclBackend


@hookimpl
def ferrule_backend() -> Backend:
    return OpenclBackend()
