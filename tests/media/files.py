"""Picture files, made on the spot."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def saved(picture, kind="PNG", **options):
    image = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def claiming(width, height):
    """A PNG whose header has this size, and which has one pixel."""
    data = saved(noise(1, 1))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
