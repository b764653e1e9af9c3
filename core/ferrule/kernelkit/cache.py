"""Keeps what a driver has compiled, so that the next start need not compile it again."""

from __future__ import annotations

import contextlib
import hashlib
import tempfile
from pathlib import Path

import platformdirs

_FORMAT_VERSION = 1
_DIGEST_BYTES = 32


class BinaryCache:
    """An entry is a SHA-256 digest and then the bytes, since drivers crash on damaged ones. All
    can be compiled again, so a missing, damaged or unwritable entry is no error."""

    def __init__(self, backend: str, folder: Path | None = None) -> None:
        """`folder` is a copy of the backend's own, to use in its place."""
        self.folder = folder or platformdirs.user_cache_path("ferrule") / "kernels" / backend

    def load(self, key: str) -> bytes | None:
        """`key` names all that the bytes depend on: the device, the driver and the source."""
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return data if digest == hashlib.sha256(data).digest() else None

    def save(self, key: str, data: bytes) -> None:
        self._write(self._path(key), hashlib.sha256(data).digest() + data)

    def show(self, name: str, text: str) -> None:
        """Leaves a source beside the entries, for people to read."""
        self._write(self.folder / name, text.encode())

    def _write(self, path: Path, data: bytes) -> None:
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as private:
                partial = Path(private, "partial")
                partial.write_bytes(data)
                partial.replace(path)

    def _path(self, key: str) -> Path:
        return self.folder / hashlib.sha256(f"{_FORMAT_VERSION}:{key}".encode()).hexdigest()[:32]
