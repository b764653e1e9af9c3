"""Compiles SYCL C++ to SPIR-V, with the compiler that Intel's SYCL runtime has for its own use.

Its interface is private, so only a release whose structures are known here is used. It runs in a
child process, since LLVM meets some errors by exiting. The child is this file, run as a script.
"""

from __future__ import annotations

import ctypes
import sys
from ctypes import POINTER, c_bool, c_char_p, c_size_t, c_uint32, c_void_p
from pathlib import Path

RELEASE = "2026.2"
"""Of intel-sycl-rt. The structures are those of `RTC.h` in Intel's LLVM."""

_SPIRV = 2


class _File(ctypes.Structure):
    _fields_ = (("path", c_char_p), ("contents", c_char_p))


class _View(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("count", c_size_t))


class _Image(ctypes.Structure):
    _fields_ = (
        ("format", c_uint32),
        ("address_bits", c_size_t),
        ("binary", _View),
        ("symbols", _View),
        ("properties", _View),
    )


class _Result(ctypes.Structure):
    _fields_ = (
        ("error", c_uint32),
        ("images", POINTER(_Image)),
        ("image_count", c_size_t),
        ("options", c_char_p),
        ("bitcode", _View),
        ("log", c_char_p),
    )


def main(library: str, folder: str, *flags: str) -> None:
    """Reads the source from standard input, and writes each module to a numbered file."""
    compile_sycl = ctypes.CDLL(library).compileSYCL
    compile_sycl.restype = _Result
    compile_sycl.argtypes = _File, _View, _View, _View, c_bool, c_uint32
    arguments = (c_char_p * len(flags))(*(flag.encode() for flag in flags))
    source = _File(b"kernels.cpp", sys.stdin.buffer.read())
    given = _View(ctypes.addressof(arguments), len(flags))
    result = compile_sycl(source, _View(), given, _View(), False, _SPIRV)
    if result.error:
        sys.exit(result.log.decode(errors="replace"))
    for index in range(result.image_count):
        binary = result.images[index].binary
        Path(folder, f"{index}.spv").write_bytes(ctypes.string_at(binary.start, binary.count))


if __name__ == "__main__":
    main(*sys.argv[1:])
