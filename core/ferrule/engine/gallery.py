"""Encodes pictures a run at a time, and keeps the rows of recent ones."""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ferrule.engine.pictured import Encoding
from ferrule.engine.projectors import Sight, run_graph
from ferrule.errors import FerruleError, ModelError
from ferrule.ir import Array
from ferrule.nn.vision import Projector, Rows
from ferrule.plugin import DeviceInfo
from ferrule.scheduler import Plan, Scheduler

if TYPE_CHECKING:
    from ferrule.media.pictures import Picture

_KEPT_BYTES = 256 << 20


class Gallery:
    """Only `layout` and `encoding` may be called without the guard."""

    def __init__(
        self, sight: Sight, scheduler: Scheduler, device: DeviceInfo, limit: bool | int
    ) -> None:
        """`limit` is the prefix cache's. What cannot be loaded or run fails now."""
        self.sight: Sight | None = sight
        self.placeholder, self.width = sight.projector.placeholder, sight.width
        self.path = sight.checkpoint.path
        self.mark = secrets.token_hex(8)
        """On its encodings, which results keep for longer than the model may live."""
        self._scheduler, self._device = scheduler, device
        self._limit = _KEPT_BYTES if limit is True else min(limit, _KEPT_BYTES)
        self._known: weakref.WeakValueDictionary[str, Encoding] = weakref.WeakValueDictionary()
        self._kept: dict[Encoding, int] = {}
        """With the bytes of their rows, the least recently used first."""
        self.placements = [self._plan(key).placement for key in sight.largest]

    def layout(self, height: int, width: int) -> Sequence[str | Rows]:
        projector = self._projector
        layout = projector.layout(height, width)
        spans = (part.count for part in layout if isinstance(part, Rows) and part.both_ways)
        if (longest := max(spans, default=0)) > projector.both_ways:  # No step could take them.
            raise ModelError(
                f"The projector of {self.path} lays out {longest:,} rows that see each other both "
                f"ways, and declares at most {projector.both_ways:,}."
            )
        return layout

    def encoding(self, picture: Picture) -> Encoding:
        height, width, _ = picture.pixels.shape
        fresh = Encoding(self.mark, picture.digest.hex(), height, width, picture.pixels)
        return self._known.setdefault(fresh.digest, fresh) if self._limit else fresh

    def advance(self, encoding: Encoding) -> None:
        """Takes its next run. Wherever Ctrl-C strikes, a later call goes on from there."""
        if encoding.rows is not None:
            return
        if not encoding.runs:
            assert encoding.pixels is not None
            encoding.runs = list(self._projector.runs(encoding.pixels))
        if (done := len(encoding.results)) < len(encoding.runs):
            run = encoding.runs[done]
            inputs = {name: _typed(array) for name, array in run.inputs.items()}
            encoding.results.append(self._scheduler.run(self._plan(run.key), inputs)["rows"])
        if len(encoding.results) == len(encoding.runs):
            encoding.rows = self._arranged(encoding)
            encoding.pixels, encoding.runs, encoding.results = None, (), []
            self.keep(encoding)

    def keep(self, encoding: Encoding) -> None:
        """Makes it the most recently used, if it has its rows."""
        if encoding.rows is None or encoding.rows.nbytes > self._limit:
            return
        self._kept.pop(encoding, None)
        self._kept[encoding] = encoding.rows.nbytes
        self._known[encoding.digest] = encoding
        while sum(self._kept.values()) > self._limit:
            del self._kept[next(iter(self._kept))]

    def close(self) -> None:
        """Its weights keep their file open and mapped."""
        self.sight = None
        self._kept.clear()

    @property
    def _projector(self) -> Projector:
        if (sight := self.sight) is None:
            raise FerruleError("This model is closed.")
        return sight.projector

    def _plan(self, key: Hashable) -> Plan:
        projector = self._projector
        return self._scheduler.plan(
            ("mmproj", key), lambda: run_graph(projector, key), self._device
        )

    def _arranged(self, encoding: Encoding) -> Array:
        size = encoding.height, encoding.width
        rows = np.asarray(self._projector.arrange(*size, encoding.results), np.float32)
        count = sum(part.count for part in self.layout(*size) if isinstance(part, Rows))
        if rows.shape != (count, self.width):
            raise ModelError(
                f"The projector of {self.path} gave rows of shape {rows.shape}, where its layout "
                f"has {count:,} of width {self.width:,}."
            )
        if not np.isfinite(rows).all():
            raise ModelError(
                f"The projector {self.path} gave values that are not finite. It may be damaged."
            )
        return rows


def _typed(array: Array) -> Array:
    return np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else np.int32)
