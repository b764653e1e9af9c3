"""Gets each program from the user's kernel library, or else the cache, or else its source."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from ferrule.kernelkit.cache import BinaryCache
from ferrule.plugin import BackendError
from ferrule_opencl.adapters import BASELINE, Adapter
from ferrule_opencl.api import cl
from ferrule_opencl.source import Source

LIBRARY = "FERRULE_OPENCL_KERNELS"

_CURE = f"Try {BASELINE}=64, for the plainest kernels in smaller work groups."
_log = logging.getLogger(__name__)
_lock = threading.Lock()


class Programs:
    def __init__(self, context: cl.Context, adapter: Adapter) -> None:
        self._context = context
        self._adapter = adapter
        self._cache = BinaryCache("opencl")
        self._library = _library()
        self._built: dict[str, cl.Program] = {}

    def kernel(self, source: Source) -> cl.Kernel:
        """A new one, since a kernel holds its arguments."""
        if source.name not in self._built:
            self._built[source.name] = self._load(source) or self._compile(source)
        return _entry(self._built[source.name], source)

    def _key(self, source: Source) -> str:
        return f"{self._adapter.identity} {source.name}"

    def _load(self, source: Source) -> cl.Program | None:
        for origin, binary in self._binaries(source):
            try:
                return self._built_from(source, [self._adapter.device], [binary])
            except (cl.Error, BackendError) as error:
                if origin:  # Two releases of a driver may give one version, so the cache is quiet.
                    _log.warning("Ferrule is not using %s: %s", origin, error)
        return None

    def _binaries(self, source: Source) -> Iterator[tuple[Path | None, bytes]]:
        if self._library:
            path = self._library / f"{source.name}.bin"
            try:
                yield path, path.read_bytes()
            except FileNotFoundError:
                pass
            except OSError as error:
                _log.warning("Ferrule is not using %s: %s", path, error.strerror)
            if binary := BinaryCache("opencl", self._library).load(self._key(source)):
                yield self._library, binary
        if binary := self._cache.load(self._key(source)):
            yield None, binary

    def _compile(self, source: Source) -> cl.Program:
        self._cache.show(f"{source.name}.cl", source.text)
        try:
            program = self._built_from(source, source.text)
        except BackendError as error:
            raise BackendError(f"{error} {_CURE}") from None
        except cl.Error as error:
            if error.code != cl.status_code.BUILD_PROGRAM_FAILURE:
                raise
            raise BackendError(
                f"{self._adapter.name} cannot build the kernel {source.name}. {_CURE} "
                f"Its compiler said:\n{error}"
            ) from None
        with contextlib.suppress(cl.Error):  # A driver need not hand its binaries out.
            self._cache.save(self._key(source), program.binaries[0])
        return program

    def _built_from(self, source: Source, *given: object) -> cl.Program:
        program = cl.Program(self._context, *given)
        program.build([f"-cl-std=CL{source.language}", "-w"], cache_dir=False)
        kernel, threads = _entry(program, source), source.entry.variant.threads
        if kernel.num_args != source.arguments:
            raise BackendError(f"It takes {kernel.num_args} arguments, not {source.arguments}.")
        info, device = cl.kernel_work_group_info, self._adapter.device
        fixed = kernel.get_work_group_info(info.COMPILE_WORK_GROUP_SIZE, device)[0]
        most = kernel.get_work_group_info(info.WORK_GROUP_SIZE, device)
        if fixed not in (0, threads) or most < threads:
            raise BackendError(
                f"On {self._adapter.name}, the kernel {source.name} runs in groups of "
                f"{min(fixed or most, most)} threads, and {threads} are needed."
            )
        return program


def _entry(program: cl.Program, source: Source) -> cl.Kernel:
    with _lock:  # pyopencl generates Python for each, under a name that two threads may both take.
        return cl.Kernel(program, f"run_{source.entry.kernel.name}")


def _library() -> Path | None:
    named = os.environ.get(LIBRARY)
    if not named:
        return None
    folder = Path(named).expanduser()
    if not folder.is_dir():
        raise BackendError(f"{LIBRARY} names {folder}, which is not a folder.")
    return folder
