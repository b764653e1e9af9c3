"""A sequence's state in a file.

The file is a zip archive, whose checksums show damage. It has `state.json`, and for each pool a
member with the sequence's pages in order, as every backend stores them. So a file from one backend
opens on any other.
"""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.engine.cache import PAGE_SIZE
from ferrule.engine.conditions import Conditions
from ferrule.engine.loop import Engine
from ferrule.engine.options import GenerationOptions
from ferrule.engine.paged import Tokens, first_seen
from ferrule.engine.pages import GONE, Pages
from ferrule.engine.pictured import NO_PICTURES, with_pictures
from ferrule.engine.request import Request
from ferrule.engine.roster import effect
from ferrule.engine.saved_pictures import described, read_pictures, write_pictures
from ferrule.engine.seat import Seat
from ferrule.errors import InputError, OutOfMemoryError
from ferrule.weights import Checkpoint
from ferrule.weights.replacing import replacing

_FORMAT, _VERSION = "ferrule-state", 1
_ADAPTED = 2
"""The version of a state made under adapters, which a reader that knows of none must refuse."""
_PICTURED = 3
"""Likewise for one with pictures."""
_HEADER = "state.json"
_DAMAGE = zipfile.BadZipFile, zlib.error, KeyError, EOFError, ValueError, RuntimeError


class SavedStates:
    def __init__(self, engine: Engine, checkpoint: Checkpoint) -> None:
        """It keeps the checkpoint's files mapped."""
        self._engine = engine
        self._seats = engine.seats
        self._checkpoint = checkpoint

    def save(self, path: str | os.PathLike[str], ids: list[int], conditions: Conditions) -> None:
        engine, length = self._engine, self._length(ids)
        if _is_other_file(destination := _path(path)):
            raise InputError(f"{path} exists and is no saved state, so it is left as it is.")
        header = {"format": _FORMAT, "version": _VERSION, **self._identity, "tokens": ids}
        if adapters := self._adapters(conditions):
            header |= {"version": _ADAPTED, "adapters": adapters}
        if pictures := conditions.pictures:
            engine.encode(pictures)
            header |= {"version": _PICTURED, "projector": self._projector}
            header |= {"pictures": described(pictures)}
        end = parted.stop if (parted := pictures.parted(length + 1)) else length + 1
        first, again = (
            Request(ids[:end], GenerationOptions(max_tokens=1), None, end + 1, conditions)
            for _ in range(2)
        )

        def write() -> None:
            """In one turn, so that nothing evicts the pages first. They are normally all there."""
            engine.batcher.submit([again])
            while not again.over:
                engine.batcher.step()
            if again.error:
                raise again.error
            with self._seats.borrowed(ids, length, conditions) as seat:
                if seat.sequence.cached < length and again.frugal:
                    raise OutOfMemoryError("There is no memory left to hold a copy of the state.")
                if seat.sequence.cached < length:
                    raise self._no_room(length)
                self._write(destination, header, seat)

        try:
            engine.complete([first])
            engine.turns.call(write)
        finally:
            again.cancelled = True

    def restore(self, path: str | os.PathLike[str], conditions: Conditions) -> list[int]:
        self._engine.check()
        try:
            with zipfile.ZipFile(_path(path)) as archive:
                with archive.open(_HEADER) as member:
                    header = json.loads(member.read(16 * self._engine.context + (1 << 24)))
                ids = self._checked(header, path, conditions)
                pictures, gallery = NO_PICTURES, self._engine.gallery
                if gallery and "pictures" in header:
                    pictures = read_pictures(archive, header["pictures"], len(ids), gallery)
                conditions = conditions.showing(pictures)
                self._engine.turns.call(self._read, archive, ids, self._length(ids), conditions)
        except InputError:
            raise
        except (OSError, *_DAMAGE) as error:
            if isinstance(error, OSError) and error.filename:
                raise InputError(f"Cannot read {path}: {error.strerror}.") from None
            raise InputError(f"{path} is damaged, or is no saved state: {error}.") from None
        return with_pictures(ids, pictures)

    @cached_property
    def _projector(self) -> str | None:
        gallery = self._engine.gallery
        return gallery.sight.checkpoint.digest() if gallery and gallery.sight else None

    @cached_property
    def _identity(self) -> dict[str, Any]:
        drafter = self._engine.drafter
        return {
            "model": self._checkpoint.digest(),
            "kv_type": self._engine.options.kv_type,
            "drafter": drafter.checkpoint and drafter.cache and drafter.checkpoint.digest(),
        }

    def _adapters(self, conditions: Conditions) -> list[dict[str, Any]]:
        return [
            {"name": adapter.path.name, "digest": adapter.digest, "scale": scale}
            for adapter, scale in self._engine.roster.active(conditions.scales)
        ]

    def _length(self, ids: list[int]) -> int:
        """Whole pages are kept, with a token left to give logits."""
        self._engine.check()
        length = (len(ids) - 1) // PAGE_SIZE * PAGE_SIZE
        if self._seats.prefixes.cost(length) > self._seats.prefixes.limit:
            raise self._no_room(length)
        return length

    def _no_room(self, length: int) -> InputError:
        prefixes = self._seats.prefixes
        return InputError(
            f"The state takes {prefixes.cost(length):,} bytes of the prefix cache, whose limit is "
            f"{prefixes.limit:,}, with the running sequences. Load with a larger prefix_cache."
        )

    def _checked(self, header: object, path: object, conditions: Conditions) -> list[int]:
        if not isinstance(header, dict) or header.get("format") != _FORMAT:
            raise InputError(f"{path} is no saved state.")
        wanted = (
            _PICTURED if "pictures" in header else _ADAPTED if "adapters" in header else _VERSION
        )
        if (version := header.get("version")) != wanted:
            raise InputError(f"{path} has format version {version!r:.20}. Upgrade Ferrule.")
        if header["model"] != self._identity["model"]:
            raise InputError(f"{path} was saved from another model than {self._checkpoint.path}.")
        if header["kv_type"] != self._identity["kv_type"]:
            raise InputError(
                f"{path} needs the model loaded with kv_type={header['kv_type']!r:.9}."
            )
        if self._identity["drafter"] not in (None, header["drafter"]):
            raise InputError(f"{path} was saved without this drafter. Load the model as it was.")
        if "pictures" in header and header["projector"] != (self._projector or ""):
            raise InputError(f"{path} has pictures, and needs the mmproj that it was saved with.")
        then, now = header.get("adapters", []), self._adapters(conditions)
        if _effect(then) != _effect(now):
            raise InputError(
                f"{path} was saved with {_described(then)}, and is being restored with "
                f"{_described(now)}. Give the lora that it was saved with."
            )
        return self._engine.check_prompt(header["tokens"])

    def _write(self, path: Path, header: Mapping[str, Any], seat: Seat) -> None:
        length, scheduler = seat.sequence.cached, self._engine.scheduler
        pictures = seat.sequence.conditions.pictures
        rows = sum(stretch.shape.count for stretch in pictures.each)
        nbytes = (
            self._seats.prefixes.cost(length) + 4 * rows * self._seats.caches[0].layout.pictures
        )
        with replacing(path, nbytes) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_HEADER, json.dumps(header))
            write_pictures(archive, pictures)
            for sequence, pages in self._parts(seat, length):
                own = [sequence.states[length]] if pages.recurrent else sequence.pages[pages]
                for name, size in pages.pools.items():
                    with archive.open(name, "w", force_zip64=True) as member:
                        data = np.empty(size, np.uint8)
                        for page in own[0 if pages.recurrent else first_seen(pages, length) :]:
                            scheduler.read_state(name, page * size, data)
                            member.write(data.data)

    def _read(
        self, archive: zipfile.ZipFile, ids: list[int], length: int, conditions: Conditions
    ) -> None:
        """The pages are shown to other sequences only once all have proved sound."""
        self._engine.batcher.sweep()
        with self._seats.borrowed(ids, 0, conditions) as seat:
            for sequence, pages in self._parts(seat, length):
                own = _reserved(sequence, pages, length)
                for name, size in pages.pools.items():
                    if archive.getinfo(name).file_size != size * len(own):
                        raise ValueError(f"its {name} has the wrong size")
                    with archive.open(name) as member:
                        for page in own:
                            data = np.frombuffer(member.read(size), np.uint8).reshape(size)
                            self._engine.scheduler.write_state(name, page * size, data)
                sequence.cached = length
            seat.marks = [length]
            self._seats.keep(seat)
            if seat.lease.node.length < length:
                raise self._no_room(length)
        for first in conditions.pictures.pictures:
            assert self._engine.gallery
            self._engine.gallery.keep(first.encoding)

    def _parts(self, seat: Seat, length: int) -> Iterator[tuple[Tokens, Pages]]:
        for cache, sequence in zip(self._seats.caches, seat.lease.sequences, strict=True):
            yield from ((sequence, pages) for pages in cache.pages if length)


def _effect(adapters: Any) -> tuple[tuple[str, float], ...]:
    try:
        return effect((str(each["digest"]), float(each["scale"])) for each in adapters)
    except (TypeError, OverflowError):
        raise ValueError("its adapters are malformed") from None


def _described(adapters: list[dict[str, Any]]) -> str:
    """With a digest, since a file that was trained further keeps its name."""
    each = (f"{x['name']!s:.80} ({x['digest']!s:.8}) at scale {x['scale']}" for x in adapters)
    return " and ".join(each) or "no adapter"


def _reserved(sequence: Tokens, pages: Pages, length: int) -> list[int]:
    if pages.recurrent:
        return [sequence.states.setdefault(length, pages.take())]
    first = first_seen(pages, length)
    own = sequence.pages[pages] = [GONE] * first
    own.extend(pages.take() for _ in range(first, length // PAGE_SIZE))
    return own[first:]


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path) or not Path(path).name:
        raise InputError(f"The path must name a file, not {path!r:.80}.")
    return Path(os.path.expanduser(path))  # noqa: PTH111  # Path's raises for an unknown user.


def _is_other_file(path: Path) -> bool:
    """Such as a model, named by mistake. An empty file or a damaged state may be replaced."""
    try:
        if not path.is_file():
            return path.exists()
        with path.open("rb") as file:
            return (start := file.read(40)) != b"" and not start.endswith(_HEADER.encode())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
