"""The progress bar that downloading and quantizing share."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from huggingface_hub.utils.tqdm import tqdm


class Bar(tqdm):
    """Drawn on standard error even if that is not a terminal, since the caller asked for it."""

    monitor_interval = 0  # tqdm's monitor is a thread that outlives the bar.
    hidden = False

    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = self.hidden
        if not self.hidden and not sys.stderr.isatty():
            options["mininterval"] = 2.0  # A log keeps every redraw.
        super().__init__(*args, **options)  # type: ignore[no-untyped-call]

    def counting(self, chunks: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
        for chunk in chunks:
            yield chunk
            self.update(len(chunk))


class HiddenBar(Bar):
    hidden = True
