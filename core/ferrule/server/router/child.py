"""One model's `ferrule serve` process, from its launch until it is gone."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import logging
import os
import re
import secrets
import signal
import subprocess
import sys
from collections.abc import AsyncIterator

from ferrule import system
from ferrule.errors import ModelError
from ferrule.server.log import REQUEST_LINE
from ferrule.server.router.catalog import Entry

_READY = re.compile(r"(Serving .*) at (http://127\.0\.0\.1:\d+)")
_log = logging.getLogger("ferrule.server")


class Child:
    def __init__(self, name: str, process: asyncio.subprocess.Process, key: str) -> None:
        self.name = name
        self.url = ""
        self.headers = {"x-api-key": key}
        self._process = process
        self._last_words = collections.deque[str](maxlen=20)
        self._settled = asyncio.Event()
        self._stopped = False
        self._watch = asyncio.create_task(self._follow())

    async def ready(self) -> None:
        await self._settled.wait()
        if not self.url:
            raise ModelError(await self.ended())

    async def ended(self) -> str:
        return await asyncio.shield(self._watch)

    async def stop(self, seconds: float) -> None:
        """It may finish its open requests for that long."""
        self._stopped = True
        if self._watch.done():
            return
        group = system.ProcessGroup(self._process.pid)
        deadline = asyncio.get_running_loop().call_later(seconds, group.kill)
        self._watch.add_done_callback(lambda _: deadline.cancel())
        group.terminate()
        await asyncio.wait([self._watch])

    async def _follow(self) -> str:
        async for line in _lines(self._process):
            if not self.url and (ready := _READY.fullmatch(line)):
                self.url = ready[2]
                _log.info("%s: %s", self.name, ready[1])
                self._settled.set()
                self._last_words.clear()
            elif line:
                _log.warning("%s: %s", self.name, line)
                if not REQUEST_LINE.match(line):  # Last words may go to any client.
                    self._last_words.append(line)
        status = await self._process.wait()
        self._settled.set()
        if status > 0 and self._last_words:
            said = re.split(r"(?im)^error: ", "\n".join(self._last_words))
            return said[-1] if len(said) > 1 else self._last_words[-1]
        cause = (
            f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
        )
        if not self._stopped:
            _log.warning("%s: Its process ended with %s.", self.name, cause)
        return f"Its process ended with {cause}."


async def _lines(process: asyncio.subprocess.Process) -> AsyncIterator[str]:
    assert process.stderr
    while not process.stderr.at_eof():
        with contextlib.suppress(ValueError):  # A line that is too long is dropped.
            yield (await process.stderr.readline()).decode(errors="replace").rstrip()


@contextlib.asynccontextmanager
async def launch(name: str, entry: Entry) -> AsyncIterator[Child]:
    key = secrets.token_hex()
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "ferrule", "serve", f"--model={entry.source}", *entry.flags),
        *(f"--alias={name}", "--port=0", "--until-stdin-closes"),
        f"--max-requests={sys.maxsize}",  # The router has counted them.
        stdin=subprocess.PIPE,  # It closes however the router dies.
        stderr=subprocess.PIPE,
        env=os.environ | {"FERRULE_API_KEY": key},
        **system.OWN_GROUP,  # Ctrl-C is for the router alone, which drains first.
    )
    child = Child(name, process, key)
    try:
        await child.ready()
        yield child
    finally:
        await child.stop(entry.stop_timeout)
