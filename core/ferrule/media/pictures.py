"""Pictures from files, bytes, arrays and data URLs, decoded to what a person sees."""

import base64
import hashlib
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ferrule.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 64 << 20

PictureSource: TypeAlias = "Picture | str | os.PathLike[str] | bytes | Image | NDArray[np.generic]"


@dataclass(frozen=True, eq=False)
class Picture:
    """Upright, opaque sRGB pixels: uint8[height, width, 3], which must not change afterwards."""

    pixels: NDArray[np.uint8] = field(repr=False)

    @cached_property
    def digest(self) -> bytes:
        """SHA-256 of the size and the pixels, so the file's format and metadata do not count."""
        hashed = hashlib.sha256(repr(self.pixels.shape).encode())
        hashed.update(np.ascontiguousarray(self.pixels).data)
        return hashed.digest()

    def __deepcopy__(self, memo: object) -> "Picture":
        # Messages are copied on their way to a template, and the pixels need not be.
        return self


def open_picture(source: PictureSource, *, name: str | None = None) -> Picture:
    """Decode a path, a file's bytes, a `data:` URL, a Pillow image or an array.

    Errors call the picture `name`, which is by default its path. No URL is fetched.
    """
    if isinstance(source, Picture):
        return source
    # Pillow takes tens of milliseconds to import, which text should not pay.
    from ferrule.media import pictures_decoding as decoding

    if isinstance(source, str) and is_data_url(source):
        name = name or "The picture in the data URL"
        source = data_url_bytes(source, name)
    elif isinstance(source, str | os.PathLike):
        name = name or f"The picture {_shortened(os.fspath(source))}"
        source = _file_bytes(os.fspath(source), name)
    name = name or "The picture"
    if isinstance(source, bytes | bytearray | memoryview):
        _check_bytes(len(source), name)
        pixels = decoding.from_bytes(bytes(source), name)
    elif isinstance(source, np.ndarray):
        pixels = decoding.from_array(source, name)
    else:
        pixels = decoding.from_image(source, name)
    pixels.flags.writeable = False
    return Picture(pixels)


def count_pixels(file: bytes, name: str) -> int:
    """From the header alone. It refuses whatever `open_picture` would on seeing that."""
    from ferrule.media import pictures_decoding as decoding

    with decoding.opened(file, name) as image:
        return image.width * image.height


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def data_url_bytes(url: str, name: str) -> bytes:
    """The file in a base64 `data:` URL. Its media type is ignored, since clients mislabel."""
    header, comma, payload = url.partition(",")
    if not comma or not header.lower().endswith(";base64"):
        raise InputError(
            f"{name} is not a base64 data URL. Write it as data:image/png;base64,DATA."
        )
    # Line breaks may add a few percent. The exact size is checked once it is known.
    _check_bytes(len(payload) * 2 // 3, name)
    try:
        packed = payload.encode("ascii").translate(None, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(packed + b"=" * (-len(packed) % 4), b"-_", validate=True)
    except ValueError:
        raise InputError(f"{name} is not valid base64. Encode the whole file again.") from None


def _file_bytes(path: str, name: str) -> bytes:
    if path[:8].lower().startswith(("http://", "https://")):
        raise InputError(f"{name} is a URL, and Ferrule fetches none. Download it first.")
    try:
        with Path(path).expanduser().open("rb") as file:
            _check_bytes(os.fstat(file.fileno()).st_size, name)
            # A pipe has no size to check beforehand.
            return file.read(MAX_BYTES + 1)
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{name} cannot be read: {reason}. Check the path.") from None


def _check_bytes(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{name} is too large: the limit for a file is {MAX_BYTES >> 20} MiB. "
            "Scale it down, or save it as JPEG."
        )


def _shortened(path: str) -> str:
    # Bare base64 that was taken for a path would otherwise fill the screen.
    return path if len(path) <= 300 else f"{path[:60]}..."
