"""A projector that makes a row of each pixel, for the tiny model of each kind of cache."""

import contextlib
from unittest import mock

import numpy as np

from ferrule import ir, nn
from ferrule.engine import projectors
from ferrule.engine.gallery import Gallery
from ferrule.nn.vision import Rows, Run
from ferrule.weights import open_checkpoint
from ferrule.weights.gguf_writer import header
from tests.engine.families import family, load

MOST, LINE = 160, 16
"""The most pixels in a picture, and in a run."""


class Dots:
    placeholder, largest = "<s>", ("line",)

    def __init__(self, settings, w, text):
        self.w = w
        self.both_ways = MOST * (text.architecture == "gemma4")

    def layout(self, height, width):
        return ["[", Rows(height * width, width, bool(self.both_ways)), "]"]

    def runs(self, pixels):
        flat = pixels.reshape(-1, 3) / 128 - 1
        return (Run("line", {"dots": flat[at : at + LINE]}) for at in range(0, len(flat), LINE))

    def graph(self, key):
        return nn.linear(ir.input("dots", [ir.Dim("dots", LINE), 3]), self.w.mm)

    def arrange(self, height, width, results):
        return np.concatenate(results)


def write_dots(path, width, seed=0, metadata=(), name="mm.weight"):
    keys = {"general.architecture": "clip", "clip.has_vision_encoder": True}
    keys |= {"clip.projector_type": "dots", **dict(metadata)}
    weight = np.random.default_rng(seed).standard_normal((width, 3), "f4")
    path.write_bytes(header(keys, [(name, weight.shape, 0)]) + weight.tobytes())
    return path


def seeing(name, folder, backend="cpu", seed=0, **options):
    """Its template takes only strings."""
    width = open_checkpoint(family(name)).tensors["token_embd.weight"].shape[1]
    path = folder / f"dots-{seed}.gguf"
    options.setdefault("mmproj", path if path.exists() else write_dots(path, width, seed))
    with mock.patch.object(projectors, "find_projector", lambda name: Dots):
        model = load(name, backend, **options)
    model._intake.use_template("{% for m in messages %}{{ m.content }}|{% endfor %}")
    return model


@contextlib.contextmanager
def runs_taken():
    """The digest of the picture, for each run of a projector."""
    taken, advance = [], Gallery.advance

    def record(gallery, encoding):
        taken.append(encoding.digest)
        advance(gallery, encoding)

    with mock.patch.object(Gallery, "advance", record):
        yield taken
