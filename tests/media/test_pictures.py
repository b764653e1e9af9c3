"""What a person sees in a file. The expected pixels are worked out without Pillow."""

import base64
import copy
import io
import random
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from ferrule.errors import InputError
from ferrule.media.pictures import MAX_BYTES, count_pixels, open_picture
from tests.media.files import claiming, data_url, noise, saved

PIXELS = noise(6, 8)
GREY = PIXELS[..., 0]
AS_GREY = np.stack([GREY] * 3, -1)
# By the EXIF standard's table of the sides that the stored first row and first column are.
UPRIGHT = {
    1: lambda x: x,
    2: lambda x: x[:, ::-1],
    3: lambda x: x[::-1, ::-1],
    4: lambda x: x[::-1],
    5: lambda x: x.swapaxes(0, 1),
    6: lambda x: x.swapaxes(0, 1)[:, ::-1],
    7: lambda x: x.swapaxes(0, 1)[::-1, ::-1],
    8: lambda x: x.swapaxes(0, 1)[::-1],
}


def shows(source, expected, within=0):
    pixels = open_picture(source).pixels
    assert (pixels.dtype, pixels.shape) == (np.uint8, np.shape(expected))
    assert np.abs(pixels.astype(int) - expected).max() <= within


def test_every_kind_of_source_gives_the_same_picture(tmp_path):
    file = tmp_path / "é 1.jpg"  # Names and media types are often wrong.
    file.write_bytes(data := saved(PIXELS))
    wrapped = "DATA:image/jpeg;charset=utf-8;BASE64," + base64.encodebytes(data).decode()
    safe = "data:;base64," + base64.urlsafe_b64encode(data).decode().rstrip("=")
    sources = [file, str(file), data, bytearray(data), data_url(data), wrapped, safe]
    sources += [Image.fromarray(PIXELS), PIXELS, PIXELS / 255, np.asfortranarray(PIXELS)]
    sources += [PIXELS.astype(np.int64), PIXELS.astype(np.uint16) * 257]
    sources += [saved(PIXELS, kind, lossless=True) for kind in ("BMP", "TIFF", "WEBP", "PPM")]
    for source in sources:
        shows(source, PIXELS)
    assert len({open_picture(source).digest for source in sources}) == 1


def test_the_digest_tells_pixels_and_shapes_apart_and_cannot_go_stale():
    mine = PIXELS.copy()
    picture = open_picture(mine)
    mine[0, 0, 0] ^= 1
    others = [open_picture(x).digest for x in (mine, PIXELS.reshape(8, 6, 3))]
    assert len({picture.digest, *others}) == 3
    assert not picture.pixels.flags.writeable
    assert open_picture(picture) is copy.deepcopy(picture) is picture


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", UPRIGHT)
def test_orientation(kind, orientation):
    blocks = AS_GREY[:2, :3].repeat(16, 0).repeat(16, 1)
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(blocks, kind, exif=exif, **({} if kind == "TIFF" else {"quality": 100}))
    for source in data, Image.open(io.BytesIO(data)):
        shows(source, UPRIGHT[orientation](blocks), within=4)


@pytest.mark.parametrize("exif", [b"nonsense", b"II*\0", b"II*\0\x08\0\0\0\xff\xff\x12\x01"])
@pytest.mark.filterwarnings("error")
def test_damaged_metadata_is_passed_over(exif):
    shows(saved(PIXELS, exif=b"Exif\0\0" + exif, icc_profile=b"nonsense"), PIXELS)


def test_what_is_transparent_is_over_white():
    alpha = noise(6, 8, seed=1)[..., :1]
    for colour, opaque in (PIXELS, PIXELS), (GREY[..., None], AS_GREY):
        expected = opaque * (alpha / 255) + 255 - alpha
        shows(layered := np.concatenate([colour, alpha], -1), expected, within=1)
        shows(saved(layered), expected, within=1)
    clear = (GREY[0, 0] == GREY)[..., None]
    shows(saved(GREY, transparency=int(GREY[0, 0])), np.where(clear, 255, AS_GREY))
    deep = GREY.astype(np.uint16) * 257
    shows(saved(deep, transparency=int(deep[0, 0])), np.where(clear, 255, AS_GREY))


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_palette(kind):
    indices, colours = GREY % 4, PIXELS[0, :4].copy()
    image = Image.fromarray(indices)
    image.putpalette(colours.tobytes())
    shows(saved(image, kind), colours[indices])
    colours[2] = 255
    shows(saved(image, kind, transparency=2), colours[indices])


def test_greys_of_every_depth():
    deep = GREY.astype(np.uint16) * 257
    for data in saved(GREY), saved(deep), saved(deep, "TIFF"), saved(deep, "PPM"):
        shows(data, AS_GREY)
    for levels in deep.astype(">u2"), GREY / np.float32(255), GREY.astype(np.float32):
        shows(saved(levels, "TIFF"), AS_GREY)
    shows(saved(GREY > 127), (AS_GREY > 127) * 255)
    dark = np.full((1, 1), 200, np.uint16)
    for kind in "PNG", "PPM":
        shows(saved(dark, kind), [[[1] * 3]])
    shows(np.array([[np.nan, -1, 0.2, np.inf]]), [[[x] * 3 for x in (0, 0, 51, 255)]])


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk(kind):
    inks = {(0, 0, 0, 0): (255, 255, 255), (255, 0, 0, 0): (0, 255, 255), (0, 0, 0, 255): (0, 0, 0)}
    for ink, colour in inks.items():
        shows(saved(Image.new("CMYK", (8, 8), ink), kind), np.tile(colour, (8, 8, 1)), within=2)


def profile(space, tags):
    table, data = b"", b""
    for name, value in tags.items():
        table += struct.pack(">4sII", name, 132 + 12 * len(tags) + len(data), len(value))
        data += value
    body = struct.pack(">I", len(tags)) + table + data
    fields = (
        128 + len(body),
        0x02100000,
        b"mntr",
        space,
        b"XYZ ",
        b"acsp",
        xyz(0.9642, 1, 0.8249)[8:],
    )
    return struct.pack(">I4xI4s4s4s12x4s28x12s48x", *fields) + body


def xyz(*values):
    return b"XYZ " + struct.pack(">4x3i", *(round(x * 65536) for x in values))


def test_a_colour_profile():
    """These say that levels are linear in light, and that the first channel is sRGB's green."""
    linear = b"curv" + bytes(8)
    red, green = xyz(0.4361, 0.2225, 0.0139), xyz(0.3851, 0.7169, 0.0971)
    tags = {b"rXYZ": green, b"gXYZ": red, b"bXYZ": xyz(0.1431, 0.0606, 0.7141)}
    swapped = profile(b"RGB ", tags | dict.fromkeys([b"rTRC", b"gTRC", b"bTRC"], linear))
    stored = PIXELS // 2 + 64
    light = 255 * (1.055 * (stored / 255) ** (1 / 2.4) - 0.055)
    shows(saved(stored, icc_profile=swapped), light[..., [1, 0, 2]], within=1.5)
    opaque = np.dstack([stored, np.full_like(GREY, 255)])
    shows(saved(opaque, icc_profile=swapped), light[..., [1, 0, 2]], within=1.5)
    grey = profile(b"GRAY", {b"kTRC": linear})
    shows(saved(stored[..., 0], icc_profile=grey), light[..., [0, 0, 0]], within=1.5)
    shows(saved(PIXELS, icc_profile=grey), PIXELS)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF"])
def test_of_an_animation_the_first_frame(kind):
    later = [Image.fromarray(noise(6, 8, seed)) for seed in (1, 2)]
    shows(saved(PIXELS, kind, save_all=True, append_images=later, lossless=True), PIXELS)
    if kind == "PNG":
        data = saved(PIXELS, save_all=True, append_images=later, default_image=True)
        shows(data, np.asarray(later[0]))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "AVIF", "PPM"])
def test_a_damaged_file_is_refused_by_name_or_read(kind, tmp_path):
    data, file = saved(noise(64, 64), kind), tmp_path / "holiday.img"
    for length in 0, 10, len(data) // 2:
        file.write_bytes(data[:length])
        with pytest.raises(InputError, match=r"holiday\.img is unreadable"):
            open_picture(file)
    rng = random.Random(0)
    for _ in range(20):
        damaged = bytearray(data)
        damaged[rng.randrange(200)] ^= 1 << rng.randrange(8)
        try:
            assert open_picture(damaged).pixels.shape[2:] == (3,)
        except InputError as error:
            assert "unreadable" in str(error) or "too large" in str(error)


@pytest.mark.parametrize("kind", ["EPS", "ICO", "TGA", "PCX", "PDF"])
def test_other_formats_are_not_opened(kind):
    with pytest.raises(InputError, match="it is not a JPEG, PNG"):
        open_picture(saved(noise(16, 16), kind))


@pytest.mark.parametrize("side", [8193, 10_000, 100_000])
@pytest.mark.filterwarnings("error")
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(InputError, match=r"too large.*67,108,864"):
        open_picture(claiming(side, side))
    assert count_pixels(claiming(8192, 8192), "It") == 1 << 26


@pytest.mark.parametrize("sides", [(1 << 26, 1), (1, 1 << 16)])
def test_a_side_that_would_take_gigabytes_to_resize_is_refused_from_the_header(sides):
    with pytest.raises(InputError, match=r"too large.*65,535"):
        count_pixels(claiming(*sides), "It")


def test_a_deep_tiff_whose_zero_is_white():
    file = io.BytesIO()
    Image.fromarray(np.array([[0, 65535]], np.uint16)).save(file, "tiff")
    usual, inverse = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    assert open_picture(file.getvalue().replace(usual, inverse)).pixels[0, :, 0].tolist() == [
        255,
        0,
    ]


def test_text_that_unpacks_without_end_is_refused():
    data, text = saved(PIXELS), b"zTXt" + b"k\0\0" + zlib.compress(bytes(1 << 24))
    chunk = struct.pack(">I", len(text) - 4) + text + struct.pack(">I", zlib.crc32(text))
    with pytest.raises(InputError, match="unreadable"):
        open_picture(data[:33] + chunk + data[33:])


def test_what_else_is_refused(tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    for source, cause in [
        (tmp_path / "big", "big is too large: the limit for a file is 64 MiB"),
        (tmp_path / "absent", "absent cannot be read: No such file"),
        (tmp_path, "Is a directory"),
        ("a\0b", "cannot be read"),
        ("A" * 9999, r"^.{,200}$"),
        ("http://127.0.0.1/cat.png", "fetches none"),
        ("data:image/png,abc", "not a base64 data URL"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/png;base64,a*bc", "not valid base64"),
        (None, "of type NoneType"),
        (np.zeros((3, 8, 8)), r"shape \(3, 8, 8\)"),
        (np.zeros((0, 8)), "empty"),
        (np.broadcast_to(np.uint8(0), (9000, 9000)), "too large"),
    ]:
        with pytest.raises(InputError, match=cause):
            open_picture(source)


def test_pillow_is_imported_only_to_open_a_picture():
    code = "import sys, ferrule.cli.app, ferrule.media.pictures; sys.exit('PIL' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
