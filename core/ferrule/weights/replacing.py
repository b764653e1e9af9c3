"""An output file that appears whole or not at all."""

from __future__ import annotations

import contextlib
import glob
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ferrule.errors import InputError


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Gives the system's refusal as an error that names `path`."""
    try:
        yield
    except OSError as error:
        cause = (error.strerror or str(error)).lower()
        raise InputError(f"Cannot write {path}: {cause}.") from error


def check_writable(path: Path) -> Path:
    """Refuses an output before any work is done."""
    with writing(path):
        if not path.parent.is_dir():
            raise InputError(f"Cannot write {path}: there is no folder {path.parent}.")
        if not os.access(path.parent, os.W_OK):
            raise InputError(f"Cannot write {path}: the folder {path.parent} is read-only.")
        if path.exists() and not path.is_file():
            raise InputError(f"Cannot write {path}: it exists, and is not a regular file.")
    return path


@contextlib.contextmanager
def replacing(path: Path, nbytes: int) -> Iterator[BinaryIO]:
    """A file that becomes `path` once its `nbytes` are on disk."""
    partial = path.with_name(f"{_stem(path)}{secrets.token_hex(4)}.partial")
    try:
        with writing(path):
            # Some network file systems report no size at all.
            if (disk := shutil.disk_usage(path.parent)).total and disk.free < nbytes:
                raise InputError(
                    f"Cannot write {path}: it needs {nbytes:,} bytes, and its disk has "
                    f"{disk.free:,} free. Make room, or write it elsewhere."
                )
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file)
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def sweep(path: Path) -> None:
    """Removes what killed writers of `path` left. None may be running."""
    for partial in path.parent.glob(f"{glob.escape(_stem(path))}*.partial"):
        partial.unlink(missing_ok=True)


def _stem(path: Path) -> str:
    """Short enough for any file system, and different for names that start alike."""
    return f"{path.name[:40]}.{zlib.crc32(os.fsencode(path.name)):08x}"
