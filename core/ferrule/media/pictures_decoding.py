"""From whatever Pillow reads to upright, opaque, 8-bit sRGB."""

import contextlib
import io
import struct
import threading
import warnings
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from ferrule.errors import InputError

# Pillow knows many more, and hands some of them (EPS) to other programs.
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF")
_FORMAT_NAMES = "JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or PNM"
_MAX_PIXELS = 1 << 26  # A 64-megapixel camera's 9248 x 6936 is just inside.
_MAX_SIDE = 65_535
"""As in JPEG. Resizing takes memory by the side, however few the pixels."""

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Warning filters belong to the process, so threads take turns to change them.
_filters = threading.Lock()


@contextlib.contextmanager
def opened(file: bytes, name: str) -> Iterator[Image.Image]:
    """With only its header read."""
    with _decoding(name):
        with _quietly():
            image = Image.open(io.BytesIO(file), formats=FORMATS)
        with image:
            _check_size(image.width, image.height, name)
            yield image


def from_bytes(file: bytes, name: str) -> NDArray[np.uint8]:
    with opened(file, name) as image:
        if image.info.get("default_image"):
            # An animated PNG's stand-in for old viewers is no frame of the animation.
            image.seek(1)
        return _as_seen(image)


def from_image(image: object, name: str) -> NDArray[np.uint8]:
    if not isinstance(image, Image.Image):
        raise InputError(
            f"{name} is of type {type(image).__name__}. "
            "Give a path, a file's bytes, a data URL, a Pillow image or a NumPy array."
        )
    _check_size(image.width, image.height, name)
    with _decoding(name):
        return _as_seen(image)


def from_array(array: NDArray[np.generic], name: str) -> NDArray[np.uint8]:
    channels = array.shape[2] if array.ndim == 3 else 1
    if array.ndim not in (2, 3) or not 1 <= channels <= 4 or array.dtype.kind not in "buif":
        raise InputError(
            f"{name} is an array of {array.dtype} with shape {array.shape}. "
            "Give numbers as [height, width] or [height, width, 1 to 4 channels]."
        )
    _check_size(array.shape[1], array.shape[0], name)
    if array.dtype != np.uint8:
        array = _eight_bits(array, _white(array))
    return _as_seen(Image.fromarray(array.reshape(array.shape[:2]) if channels == 1 else array))


def _check_size(width: int, height: int, name: str) -> None:
    if width * height > _MAX_PIXELS:
        raise InputError(
            f"{name} is too large: it has {width} x {height} pixels, "
            f"and the limit is {_MAX_PIXELS:,}. Scale it down."
        )
    if max(width, height) > _MAX_SIDE:
        raise InputError(
            f"{name} is too large: it has {width} x {height} pixels, "
            f"and the limit for a side is {_MAX_SIDE:,}. Scale it down, or cut it up."
        )
    if width * height == 0:
        raise InputError(f"{name} is empty: it has {width} x {height} pixels.")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Without Pillow's warnings of odd metadata, and of sizes that are about to be refused."""
    with _filters, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        yield


@contextlib.contextmanager
def _decoding(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(
            f"{name} is too large: the limit is {_MAX_PIXELS:,} pixels. Scale it down."
        ) from None
    except UnidentifiedImageError:
        raise InputError(
            f"{name} is unreadable: it is not a {_FORMAT_NAMES} image, or its header is damaged. "
            "Save it in one of those formats."
        ) from None
    except Exception as error:  # Each of Pillow's decoders fails with exceptions of its own.
        raise InputError(
            f"{name} is unreadable: the image is damaged or cut short ({error}). "
            "Copy or save it again."
        ) from None


def _as_seen(image: Image.Image) -> NDArray[np.uint8]:
    # Loading comes first: it turns a TIFF upright by itself, and finds a PNG's late metadata.
    image.load()
    turn = _turn(image)
    colour, alpha = _colour_and_alpha(image)
    seen = _in_srgb(colour, image.info.get("icc_profile"))
    if alpha is not None:
        seen = Image.composite(seen, Image.new("RGB", seen.size, "white"), alpha)
    return np.asarray(seen if turn is None else seen.transpose(turn))


def _turn(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also writes the metadata back, and fails on many cameras' oddities.
    try:
        with _quietly():
            return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, OSError, struct.error):
        return None  # Viewers show a picture whose metadata is damaged, as it is stored.


def _colour_and_alpha(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """The colours as L, RGB or CMYK, which are the spaces that a profile can describe."""
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow's own conversion clips these at 255, which leaves a 16-bit picture white.
        levels = np.asarray(image)
        tags = getattr(image, "tag_v2", {})
        twelve_bits = tags.get(ExifTags.Base.BitsPerSample) == (12,)
        white = 4095 if twelve_bits else 65535 if image.format == "PPM" and image.mode == "I" else 0
        clear = image.info.get("transparency")
        alpha = None if clear is None else Image.fromarray(levels != clear)
        grey = _eight_bits(levels, white or _white(levels))
        white_is_zero = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
        return Image.fromarray(~grey if white_is_zero else grey), alpha
    space = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        image = image.convert(f"{space}A")
        return image.convert(space), image.getchannel("A")
    return image if image.mode in (space, "CMYK") else image.convert(space), None


def _white(levels: NDArray[np.generic]) -> float:
    """The level of white. Only unsigned 16 bits fix it, so otherwise it is the usual one above."""
    if levels.dtype.kind == "u" and levels.dtype.itemsize == 2:
        return 65535
    brightest = float(np.max(levels, where=np.isfinite(levels), initial=0))
    # Resampling and highlights take floats somewhat past 1.
    if levels.dtype.kind in "bf" and brightest <= 2:
        return 1
    return 255 if brightest <= 255 else max(brightest, 65535)


def _eight_bits(levels: NDArray[np.generic], white: float) -> NDArray[np.uint8]:
    scaled = levels.astype(np.float32)
    scaled *= 255 / white
    np.nan_to_num(scaled, copy=False)
    return np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        # Viewers ignore a profile that is damaged, or is for another colour space.
        with contextlib.suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")  # type: ignore[assignment]
    return image if image.mode == "RGB" else image.convert("RGB")
