"""An output file that appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ferrule.errors import InputError


@contextlib.contextmanager
def replacing(path: Path, nbytes: int) -> Iterator[BinaryIO]:
    """A file that becomes `path` once its `nbytes` are on disk."""
    partial = path.with_name(f"{path.name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        # Some network file systems report no size at all.
        if (disk := shutil.disk_usage(path.parent)).total and disk.free < nbytes:
            raise InputError(
                f"Cannot write {path}: it needs {nbytes:,} bytes, and its disk has {disk.free:,} "
                "free. Make room, or write it elsewhere."
            )
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file)
        partial.replace(path)
    except OSError as error:
        cause = (error.strerror or str(error)).lower()
        raise InputError(f"Cannot write {path}: {cause}. Nothing was changed.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
