"""The hook that a module named by a `ferrule.backends` entry point implements."""

from __future__ import annotations

import pluggy

from ferrule.plugin.contract import Backend

PROJECT = "ferrule"

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def ferrule_backend() -> Backend:
    """Gives the plugin's backend, whose name must be the entry point's."""
    raise NotImplementedError
