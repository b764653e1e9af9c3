"""The pictures in a saved state: their places and their rows, but not their pixels."""

from __future__ import annotations

import zipfile
from typing import Any

import numpy as np

from ferrule.engine.gallery import Gallery
from ferrule.engine.pictured import Encoding, Stretches, stretches_in
from ferrule.errors import InputError
from ferrule.nn.vision import Rows

_ROWS = np.dtype("<f4")


def described(pictures: Stretches) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = []
    for stretch in pictures.each:
        if not stretch.first:
            encoding = stretch.encoding
            size = [encoding.height, encoding.width]
            entries.append({"digest": encoding.digest, "size": size, "starts": []})
        entries[-1]["starts"].append(stretch.start)
    return entries


def write_pictures(archive: zipfile.ZipFile, pictures: Stretches) -> None:
    for number, first in enumerate(pictures.pictures):
        assert first.encoding.rows is not None
        archive.writestr(f"picture.{number}", first.encoding.rows.astype(_ROWS).tobytes())


def read_pictures(
    archive: zipfile.ZipFile, entries: Any, length: int, gallery: Gallery
) -> Stretches:
    """Of a sequence of that length. Raises `ValueError` or `KeyError` if they are damaged."""
    placed: list[tuple[int, Rows, Encoding, int]] = []
    end = 0
    try:
        for number, entry in enumerate(entries):
            height, width = entry["size"]
            if not all(type(x) is int and 0 < x < 1 << 31 for x in (height, width)):
                raise TypeError
            encoding = Encoding(gallery.mark, str(entry["digest"]), height, width)
            stretches = list(stretches_in(encoding, gallery.layout(height, width)))
            for start, stretch in zip(entry["starts"], stretches, strict=True):
                if type(start) is not int or not end <= start <= length - stretch[0].count:
                    raise TypeError
                placed.append((start, *stretch))
                end = start + stretch[0].count
            name, shape = f"picture.{number}", (sum(x[0].count for x in stretches), gallery.width)
            if archive.getinfo(name).file_size != _ROWS.itemsize * shape[0] * shape[1]:
                raise ValueError(f"its {name} has the wrong size")
            encoding.rows = np.frombuffer(archive.read(name), _ROWS).reshape(shape)
    except (TypeError, InputError):
        raise ValueError("its pictures are malformed") from None
    return Stretches.of(placed)
