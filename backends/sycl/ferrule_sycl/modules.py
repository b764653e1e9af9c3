"""Finds the kernels' SPIR-V: shipped, or kept from an earlier start, or else compiled now."""

from __future__ import annotations

import functools
import io
import sys
import zipfile
import zlib
from pathlib import Path

import ferrule_sycl
from ferrule.kernelkit.cache import BinaryCache
from ferrule.plugin import BackendError
from ferrule_sycl import build
from ferrule_sycl.source import whole_source


@functools.cache
def modules() -> dict[str, bytes]:
    """By the name of the entry point."""
    name = build.archive_name()
    # An editable install keeps what was built apart from the sources.
    for shipped in (Path(folder, "compiled", name) for folder in ferrule_sycl.__path__):
        if shipped.exists():
            try:
                return _unpacked(shipped.read_bytes())
            except (OSError, zipfile.BadZipFile, zlib.error) as error:
                raise BackendError(f"Cannot read {shipped}: {error}. Reinstall Ferrule.") from None
    cache = BinaryCache("sycl")
    archive = cache.load(name)
    if archive is None:
        build.compiler()
        print("Compiling the SYCL kernels, once. It may take half a minute.", file=sys.stderr)
        archive = build.compile_archive(whole_source())
        cache.save(name, archive)
    return _unpacked(archive)


def _unpacked(data: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}
