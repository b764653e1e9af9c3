"""A SYCL kernel bundle on a device that SYCL drives through OpenCL, with its native code cached.

dpctl would build the SPIR-V at every start, and drop the compiler's log. So this builds it with
OpenCL, and hands the program over as `sycl::make_kernel_bundle` does. The C++ names below are
those that SYCL's headers call, and so are fixed for as long as the library is libsycl.so.9.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
from ctypes import byref, c_bool, c_char, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from ferrule.kernelkit.cache import BinaryCache
from ferrule.plugin import BackendError
from ferrule_sycl import api
from ferrule_sycl.adapters import Adapter

_NATIVE_CONTEXT = "_ZNK4sycl3_V17context9getNativeEv"
_NATIVE_DEVICE = "_ZNK4sycl3_V16device9getNativeEv"
_MAKE_BUNDLE = (
    "_ZN4sycl3_V16detail18make_kernel_bundleEmRKNS0_7contextEbNS0_12bundle_stateENS0_7backendE"
)
_EXECUTABLE, _OPENCL = b"\2", b"\1"
_BINARY_SIZES, _BINARIES, _BUILD_LOG = 0x1165, 0x1166, 0x1183

_REF = c_void_p
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "clCreateProgramWithIL": (_REF, _REF, c_char_p, c_size_t, _REF),
    "clCreateProgramWithBinary": (_REF, _REF, c_uint, _REF, _REF, _REF, _REF, _REF),
    "clBuildProgram": (c_int, _REF, c_uint, _REF, c_char_p, _REF, _REF),
    "clGetProgramInfo": (c_int, _REF, c_uint, c_size_t, _REF, _REF),
    "clGetProgramBuildInfo": (c_int, _REF, _REF, c_uint, c_size_t, _REF, _REF),
    "clReleaseProgram": (c_int, _REF),
}


class OpenClBundle:
    def __init__(self, adapter: Adapter, module: bytes) -> None:
        device, cache = adapter.device, BinaryCache("sycl")
        self._context = _native(_NATIVE_CONTEXT, adapter.context)
        self._device = _native(_NATIVE_DEVICE, device)
        # Virtual machines give different processors the same name.
        target = f"{adapter.name} {device.native_vector_width_int} {device.driver_version}"
        key = f"{target} {hashlib.sha256(module).hexdigest()}"
        binary = cache.load(key)
        program = self._from_binary(binary) if binary else None
        if not program:
            program = self._from_spirv(module)
            if binary := _binary_of(program):
                cache.save(key, binary)
        self._bundle = (_REF * 2)()  # A shared pointer, which is returned through memory.
        make = ctypes.CFUNCTYPE(None, _REF, _REF, _REF, c_bool, c_char, c_char)
        wrapped = self._bundle, program, adapter.context.addressof_ref()
        make((_MAKE_BUNDLE, api.lib()))(*wrapped, False, _EXECUTABLE, _OPENCL)

    def addressof_ref(self) -> int:
        """As on dpctl's own objects."""
        return ctypes.addressof(self._bundle)

    def _from_binary(self, binary: bytes) -> int | None:
        """None if the driver refuses it: two of its releases may give the same version."""
        given = byref(self._device), byref(c_size_t(len(binary))), byref(c_char_p(binary))
        program: int | None = _cl().clCreateProgramWithBinary(self._context, 1, *given, None, None)
        if program and self._build(program):
            _cl().clReleaseProgram(program)
            return None
        return program

    def _from_spirv(self, module: bytes) -> int:
        status = c_int()
        program: int = _cl().clCreateProgramWithIL(
            self._context, module, len(module), byref(status)
        )
        if not program:
            raise BackendError(f"its driver refuses the SPIR-V, with OpenCL error {status.value}.")
        if error := self._build(program):
            size, asked = c_size_t(), (program, self._device, _BUILD_LOG)
            _cl().clGetProgramBuildInfo(*asked, 0, None, byref(size))
            log = ctypes.create_string_buffer(size.value + 1)
            _cl().clGetProgramBuildInfo(*asked, size, log, None)
            _cl().clReleaseProgram(program)
            text = log.value.decode(errors="replace")
            raise BackendError(f"OpenCL error {error}. The compiler's log:\n{text}")
        return program

    def _build(self, program: int) -> int:
        return int(_cl().clBuildProgram(program, 1, byref(self._device), b"", None, None))


def _binary_of(program: int) -> bytes | None:
    size, word = c_size_t(), ctypes.sizeof(_REF)
    if _cl().clGetProgramInfo(program, _BINARY_SIZES, word, byref(size), None):
        return None
    binary = ctypes.create_string_buffer(size.value)
    failed = _cl().clGetProgramInfo(program, _BINARIES, word, byref(ctypes.pointer(binary)), None)
    return None if failed else binary.raw


def _native(getter: str, wrapper: Any) -> c_void_p:
    return _REF(ctypes.CFUNCTYPE(_REF, _REF)((getter, api.lib()))(wrapper.addressof_ref()))


@functools.cache
def _cl() -> ctypes.CDLL:
    """The loader that the SYCL runtime has opened, which may be on no search path."""
    api.dpctl()
    return api.declared("libOpenCL.so.1", _SIGNATURES)
