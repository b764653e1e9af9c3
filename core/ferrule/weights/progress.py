"""The progress bar that downloading and quantizing share."""

from __future__ import annotations

import sys
from typing import Any

from huggingface_hub.utils.tqdm import tqdm


class Bar(tqdm):
    """Drawn on standard error even if that is not a terminal, since the caller asked for it."""

    monitor_interval = 0  # tqdm's monitor is a thread that outlives the bar.

    def __init__(self, *args: Any, **options: Any) -> None:
        interval = 0.1 if sys.stderr.isatty() else 2.0
        super().__init__(*args, **options | {"disable": False, "mininterval": interval})


class HiddenBar(tqdm):
    monitor_interval = 0

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})
