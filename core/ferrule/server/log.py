"""A line on standard error for each request that generates or fails."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

REQUEST_LINE = re.compile(r"\d\d:\d\d:\d\d \S+ \S+ \d{3} ")
"""How one starts."""
MAX_UNWRITTEN = 1024

_ODD = re.compile(r"[^\w.,:/-]", re.ASCII)
_QUOTATION = re.compile(r"""(?<![\w\]])(?:['"{\[]|\n).*""", re.DOTALL)
_LEFT = 499
"""nginx's status for a client that left before it got one."""

_log = logging.getLogger("ferrule.server")


@dataclass
class _Entry:
    counts: dict[str, float] = field(default_factory=dict)
    dropped: str = ""
    error: str = ""


_entry = ContextVar[_Entry]("entry")


def count(**counts: float) -> None:
    _entry.get(_Entry()).counts |= counts


def dropped(tools: Iterable[str]) -> None:
    _entry.get(_Entry()).dropped = ",".join(tools)


def failed(message: str) -> None:
    _entry.get(_Entry()).error = message


class Logged:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        entry, start, status, whole = _Entry(), time.monotonic(), _LEFT, False

        async def noting(message: Message) -> None:
            nonlocal status, whole
            status = message.get("status", status)
            whole = not ("status" in message or message.get("more_body"))
            await send(message)

        _entry.set(entry)
        try:
            await self._app(scope, receive, noting)
        finally:
            if entry.counts or entry.error:
                entry.error = entry.error or ("" if whole else "The client left.")
                _log.info(_line(scope, status, time.monotonic() - start, entry))


def _line(scope: Scope, status: int, seconds: float, entry: _Entry) -> str:
    words = [time.strftime("%H:%M:%S"), _word(scope["method"]), _word(scope["path"]), str(status)]
    words += [f"{name}={round(value, 2)}" for name, value in entry.counts.items()]
    words.append(f"seconds={seconds:.2f}")
    if entry.dropped:
        words.append(f"dropped={_word(entry.dropped)}")
    if entry.error:  # What a message quotes may be the user's text.
        words.append(f"error={_QUOTATION.sub('...', entry.error[:300])!r}")
    return " ".join(words)


def _word(text: str) -> str:
    return _ODD.sub("?", text[:200])


class _Writer(logging.Handler):
    """It writes from a thread and drops what piles up, so a pipe that nobody reads stalls nothing.
    The thread goes round `sys.stderr`, whose lock Python needs in order to exit."""

    def __init__(self) -> None:
        super().__init__()
        self._file, self._encoding = sys.stderr.fileno(), sys.stderr.encoding
        self._lines = queue.SimpleQueue[str | None]()
        self._lost = 0
        self._thread = threading.Thread(target=self._run, name="ferrule-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= MAX_UNWRITTEN:
            self._lost += 1
            return
        if self._lost:
            self._lines.put(f"{self._lost:,} lines were lost: standard error was not being read.")
            self._lost = 0
        self._lines.put(self.format(record))

    def finish(self) -> None:
        self._lines.put(None)
        self._thread.join(1)

    def _run(self) -> None:
        for line in iter(self._lines.get, None):
            data = f"{line}\n".encode(self._encoding, "backslashreplace")
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(self._file, data) :]


@contextlib.contextmanager
def writing(requests: bool) -> Iterator[None]:
    """Every logger's warnings go this way too, since the requests' lines may have filled a pipe."""
    with contextlib.ExitStack() as held:
        if sys.stderr:
            root, writer = logging.getLogger(), _Writer()
            held.callback(writer.finish)
            root.addHandler(writer)
            held.callback(root.removeHandler, writer)
            _log.setLevel(logging.INFO if requests else logging.WARNING)
        yield
