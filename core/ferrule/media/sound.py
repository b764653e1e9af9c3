"""Mono sound: read from any file that libsndfile knows, resampled, and written."""

from __future__ import annotations

import io
import math
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ferrule.errors import InputError
from ferrule.ir import Array
from ferrule.weights.replacing import check_writable, replacing

FORMATS = {
    "wav": ("WAV", "PCM_16"),
    "flac": ("FLAC", "PCM_16"),
    "mp3": ("MP3", "MPEG_LAYER_III"),
    "opus": ("OGG", "OPUS"),
}
"""Those that are written, with libsndfile's container and encoding."""

_RATES = range(4_000, 768_001)
_BLOCK = 1 << 20
"""The values read at once, so that many channels take no more memory than one."""


@dataclass(frozen=True, eq=False)
class Sound:
    samples: Array = field(repr=False)
    """float32[length], from -1 to 1."""
    sample_rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate

    def save(self, path: str | os.PathLike[str]) -> None:
        """As .wav, .flac, .mp3 or .opus, by its name. The file appears whole or not at all."""
        _check_form("The sound", self, math.inf)
        save([self], destination(path), self.sample_rate)


SoundSource = str | os.PathLike[str] | bytes | Sound


def destination(name: str | os.PathLike[str]) -> Path:
    """Refuses an output's name before any work is done."""
    if not isinstance(name, str | os.PathLike) or "\0" in os.fspath(name):
        raise InputError(f"A sound is saved to a path, not to {name!r:.80}.")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises for an unknown user)
    if path.suffix.lower()[1:] not in FORMATS:
        endings = ", ".join(f".{kind}" for kind in FORMATS)
        raise InputError(f"Cannot write {path}: its name must end in one of {endings}.")
    return check_writable(path)


def save(pieces: Iterable[Sound], path: Path, sample_rate: int) -> float:
    """Gives the seconds written. The file is opened before the first piece is asked for."""
    with replacing(path, 0) as file:
        # Not straight to the file: libsndfile's callbacks would swallow a full disk, and Ctrl-C.
        levels = b"".join(map(pcm, pieces))
        file.write(encoded(levels, path.suffix.lower()[1:], sample_rate))
    return len(levels) / 2 / sample_rate


def pcm(sound: Sound) -> bytes:
    """Signed 16-bit little-endian."""
    return np.asarray(np.rint(np.clip(sound.samples, -1, 1) * 32767), "<i2").tobytes()


def encoded(levels: bytes, kind: str, sample_rate: int) -> bytes:
    """A file in one of the `FORMATS`, of what `pcm` gave."""
    import soundfile  # type: ignore[import-untyped]

    container, encoding = FORMATS[kind]
    file = io.BytesIO()
    try:
        soundfile.write(file, np.frombuffer(levels, "<i2"), sample_rate, encoding, format=container)
    except soundfile.LibsndfileError as error:
        raise InputError(f"Cannot encode the sound as {kind}: {error.error_string}") from None
    return file.getvalue()


def open_sound(source: SoundSource, sample_rate: int, most_seconds: float) -> Sound:
    """Channels are averaged. One that is longer than `most_seconds` is refused."""
    if isinstance(source, Sound):
        name, sound = "The sound", source
    elif isinstance(source, bytes):
        name, sound = "The sound", _read(io.BytesIO(source), "The sound", most_seconds)
    elif isinstance(source, str | os.PathLike):
        name, sound = os.fspath(source), _read_file(source, most_seconds)
    else:
        raise InputError(f"A sound is a path, a file's bytes or a Sound, not {source!r:.80}.")
    samples = sound.samples
    _check_form(name, sound, most_seconds)
    if not math.isfinite(peak := float(np.abs(samples).max(initial=0))):
        raise InputError(f"{name} has samples that are NaN or infinite. Export it again.")
    if not peak:
        raise InputError(f"{name} is empty or silent. Give a recording of someone speaking.")
    # A file of floats may be at any scale.
    level = samples.astype(np.float64) / max(peak, 1)
    return Sound(resampled(level, sound.sample_rate, sample_rate).astype(np.float32), sample_rate)


def resampled(samples: Array, old: int, new: int) -> Array:
    """Band-limited, through the spectrum of the whole sound."""
    if old == new:
        return samples
    # Silence keeps the end from ringing into the start, and makes both lengths whole numbers.
    period = old // math.gcd(old, new)
    padded = -(-(len(samples) + old // 10) // period) * period
    length = padded * new // old
    result = np.fft.irfft(np.fft.rfft(samples, padded), length) * (length / padded)
    return result[: -(-len(samples) * new // old)]


def _read_file(source: str | os.PathLike[str], most_seconds: float) -> Sound:
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for a writer.
            raise InputError(f"{path} is not a regular file. Give a sound file.")
        with path.open("rb") as file:
            return _read(file, str(path), most_seconds)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        cause = (getattr(error, "strerror", None) or str(error)).lower()
        raise InputError(f"Cannot read the sound {str(path)!r:.300}: {cause}.") from None


def _read(file: BinaryIO, name: str, most_seconds: float) -> Sound:
    import soundfile

    class Onward(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """Or it would seek after each read, which upsets MP3's decoder and fails in a FLAC
            of unknown length."""
            return False

    try:
        # By its bytes alone: soundfile would take a name that ends in .raw at its word.
        with Onward(
            file if isinstance(file, io.BytesIO) else file.fileno(), closefd=False
        ) as opened:
            rate, blocks, count = opened.samplerate, [np.zeros(0)], 0
            _check_size(name, 0, rate, most_seconds)
            # A header's length may be missing or wrong, so what counts is what is read.
            while len(block := opened.read(_BLOCK // opened.channels, always_2d=True)):
                blocks.append(block.mean(axis=1))
                _check_size(name, count := count + len(block), rate, most_seconds)
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"{name} cannot be read as sound: {error.error_string.rstrip('.').lower()}. "
            "Give a WAV, FLAC, Ogg, MP3 or AIFF file."
        ) from None
    if not count:
        raise InputError(f"{name} has no samples, or its header says so. Export it again.")
    return Sound(np.concatenate(blocks), rate)


def _check_form(name: str, sound: Sound, most_seconds: float) -> None:
    samples = sound.samples
    if not (isinstance(samples, np.ndarray) and samples.ndim == 1 and samples.dtype.kind == "f"):
        raise InputError(f"{name} must have its samples in a flat array of floats.")
    _check_size(name, len(samples), sound.sample_rate, most_seconds)


def _check_size(name: str, length: int, sample_rate: int, most_seconds: float) -> None:
    if not isinstance(sample_rate, int | np.integer) or int(sample_rate) not in _RATES:
        raise InputError(
            f"{name} has a sample rate of {sample_rate!r:.40}, and it must be from "
            f"{_RATES[0]:,} to {_RATES[-1]:,}."
        )
    if length > most_seconds * sample_rate:
        raise InputError(f"{name} is longer than {most_seconds:g} seconds. Cut it shorter.")
