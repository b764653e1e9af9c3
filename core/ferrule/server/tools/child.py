"""Runs a program in a process group of its own, and leaves nothing of that group behind."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Callable

import anyio

from ferrule import system
from ferrule.server.tools.config import Launch

GRACE_SECONDS = 1.0

_KEYS = "FERRULE_API_KEY", "LLAMA_API_KEY"


class Child:
    """Its three pipes never block."""

    def __init__(self, launch: Launch) -> None:
        inherited = {name: text for name, text in os.environ.items() if name not in _KEYS}
        with contextlib.ExitStack() as held:
            self._process = process = subprocess.Popen(
                [launch.command, *launch.args],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=launch.cwd or None,
                env=inherited | launch.env,
                **system.OWN_GROUP,
            )
            self._group = system.ProcessGroup(process.pid)
            held.enter_context(process)
            held.callback(self._group.kill)
            held.enter_context(self._group.tied())
            assert process.stdin and process.stdout and process.stderr
            self.stdin, self.stdout, self.stderr = process.stdin, process.stdout, process.stderr
            for pipe in (self.stdin, self.stdout, self.stderr):
                os.set_blocking(pipe.fileno(), False)
            self._held = held.pop_all()

    @property
    def status(self) -> int | None:
        """None while it runs; negative for the signal that ended it."""
        return self._process.poll()

    async def stop(self) -> None:
        """In MCP's order. Descendants are signalled even if their parent goes by itself."""
        self.stdin.close()
        await _within_grace(lambda: self.status is not None)
        for end in (self._group.terminate, self._group.kill):
            end()
            await _within_grace(lambda: self.status is not None and self._group.is_gone())

    def close(self) -> None:
        """Kills what is left at once, reaps it and closes the pipes."""
        self._held.close()


async def _within_grace(done: Callable[[], bool]) -> None:
    with anyio.move_on_after(GRACE_SECONDS):
        while not done():
            await anyio.sleep(0.01)
