"""Compiles every kernel to PTX: `python -m ferrule_cuda.build FOLDER`."""

from __future__ import annotations

import ctypes
import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from os import cpu_count
from pathlib import Path
from typing import Any

from ferrule.plugin import BackendError
from ferrule_cuda.features import ARCHITECTURES, CUDA_VERSION, ptx_name
from ferrule_cuda.source import KERNELS, units

_PACKAGE = "nvidia-cuda-nvrtc-cu12"
# Contraction would let two variants of a kernel round differently. Hot kernels write fmaf out.
_FLAGS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")


def compile_ptx(name: str, text: str, architecture: int) -> bytes:
    """NVRTC leaves its thread in the C locale, where UTF-8 cannot be read, so it gets its own."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_compile, name, text, architecture).result()


def _compile(name: str, text: str, architecture: int) -> bytes:
    nvrtc, header = _nvrtc(), (KERNELS / "ptx.cuh").read_bytes()
    flags = [flag.encode() for flag in (f"--gpu-architecture=compute_{architecture}", *_FLAGS)]
    source = text.encode(), f"{name}.cu".encode()
    _, program = nvrtc.nvrtcCreateProgram(*source, 1, [header], [b"ptx.cuh"])

    def fetched(get_size: Any, get: Any) -> bytes:
        data = bytearray(get_size(program)[1])
        get(program, data)
        return bytes(data).rstrip(b"\0")

    try:
        (result,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if result:
            log = fetched(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
            raise BackendError(f"NVRTC cannot compile {name} for sm_{architecture}:\n{log}")
        return fetched(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def build(folder: Path) -> None:
    """If any unit fails to compile, the folder is left as it was."""
    _nvrtc()
    with ThreadPoolExecutor(cpu_count()) as pool:
        jobs = {
            folder / ptx_name(name, sm): pool.submit(compile_ptx, name, unit.text, sm)
            for name, unit in units().items()
            for sm in ARCHITECTURES
        }
    compiled = {path: job.result() for path, job in jobs.items()}
    folder.mkdir(parents=True, exist_ok=True)
    for stale in set(folder.glob("*.ptx")) - compiled.keys():
        stale.unlink()
    for path, ptx in compiled.items():
        path.write_bytes(ptx)


@functools.cache
def _nvrtc() -> Any:
    """The bindings take an NVRTC that is already loaded. Left to search, they miss the one in an
    isolated build and may find a toolkit's, whose PTX is too new for many drivers."""
    cure = f"Install {_PACKAGE}=={CUDA_VERSION[0]}.{CUDA_VERSION[1]}.* and cuda-bindings."
    try:
        files = metadata.files(_PACKAGE) or []
        for pattern in ("libnvrtc-builtins.so.*", "libnvrtc.so.*"):
            ctypes.CDLL(str(next(file for file in files if file.match(pattern)).locate()))
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise BackendError(f"Building the CUDA kernels needs NVRTC: {error}. {cure}") from None
    _, major, minor = nvrtc.nvrtcVersion()
    if (major, minor) != CUDA_VERSION:
        raise BackendError(f"The NVRTC that was loaded is {major}.{minor}. {cure}")
    return nvrtc


if __name__ == "__main__":
    try:
        build(Path(sys.argv[1]))
    except BackendError as error:
        sys.exit(str(error))
