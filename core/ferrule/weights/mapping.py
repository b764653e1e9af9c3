"""Maps a weight file into memory, and recognises what a failed download leaves in its place."""

from __future__ import annotations

import contextlib
import mmap
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from ferrule.errors import ModelError

FETCH_AGAIN = "The download was probably interrupted; fetch it again."


def expand_path(source: str | os.PathLike[str]) -> Path:
    if not isinstance(source, str | os.PathLike) or source == "" or "\0" in os.fspath(source):
        raise ModelError(f"A model's source must be a path or a hub name, not {source!r:.80}.")
    # Unlike Path.expanduser, this leaves an unknown user's name alone and does not raise.
    return Path(os.path.expanduser(source))  # noqa: PTH111


def map_file(path: Path) -> mmap.mmap:
    """A read-only mapping, which lets go of the file when its last reference goes."""
    with reading(path):
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for a writer.
            raise ModelError(f"{path} is not a regular file, so it cannot be mapped.")
        if status.st_size == 0:
            raise ModelError(f"{path} is empty. {FETCH_AGAIN}")
        with path.open("rb") as file:
            _refuse_placeholder(path, file.read(64))
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Gives the system's refusal as an error that names the file, or else `path`."""
    try:
        yield
    except OSError as error:
        cause = (error.strerror or str(error)).lower()
        raise ModelError(f"Cannot read {error.filename or path}: {cause}.") from error


def _refuse_placeholder(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(
            f"{path} is a Git LFS pointer, not a GGUF or safetensors file. "
            "Run `git lfs pull` in its repository to fetch the weights."
        )
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise ModelError(
            f"{path} is an HTML page, not a GGUF or safetensors file. "
            "Download the file itself, not the page that shows it."
        )
