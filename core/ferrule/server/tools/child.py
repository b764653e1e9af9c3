"""Runs a program in a process group of its own, and leaves nothing of that group behind."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable

import anyio

from ferrule.server.tools.config import Launch

GRACE_SECONDS = 1.0

_KEYS = "FERRULE_API_KEY", "LLAMA_API_KEY"

# Nothing is ever written to its input, so `read` returns only when this process has died.
_WATCHDOG = 'read _; kill -s KILL -- "-$0"'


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
                start_new_session=True,
            )
            held.enter_context(process)
            held.callback(self._signal, signal.SIGKILL)
            watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG, str(process.pid)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={},
                start_new_session=True,
            )
            held.enter_context(watchdog)
            held.callback(watchdog.kill)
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
        for number in (signal.SIGTERM, signal.SIGKILL):
            self._signal(number)
            await _within_grace(self._is_gone)

    def close(self) -> None:
        """Kills what is left at once, reaps it and closes the pipes."""
        self._held.close()

    def _signal(self, number: int) -> bool:
        try:
            os.killpg(self._process.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    def _is_gone(self) -> bool:
        if self.status is None:
            return False
        # A container's first process inherits the orphans, and nothing else would reap them.
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-self._process.pid, os.WNOHANG)[0]:
                pass
        return not self._signal(0)


async def _within_grace(done: Callable[[], bool]) -> None:
    with anyio.move_on_after(GRACE_SECONDS):
        while not done():
            await anyio.sleep(0.01)
