"""Turns what a backend raises into typed errors that hold none of its memory."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import traceback
from collections.abc import Iterator
from types import FrameType

from ferrule.errors import BackendError, DeviceLostError, FerruleError, OutOfMemoryError
from ferrule.plugin import DeviceInfo


class Blame:
    """Names one device in the errors of its backend's code."""

    def __init__(self, info: DeviceInfo, advice: str = "") -> None:
        """`advice` says how to need less of its memory."""
        self._info = info
        self._advice = advice

    @contextlib.contextmanager
    def during(self, activity: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.translate(error, activity)
            raise

    def translate(self, error: Exception, activity: str) -> None:
        """Raises what the user should see, unless that is `error` as it stands."""
        worded = isinstance(error, FerruleError)
        if worded and not isinstance(error, OutOfMemoryError | DeviceLostError):
            return
        if _from_signal_handler(error):
            return
        device, cause = self._info.id, str(error).rstrip(".") or "no reason was given"
        if isinstance(error, OutOfMemoryError | MemoryError):
            problem = f"{device} ran out of memory while {activity}: {cause}."
            raise OutOfMemoryError(f"{problem} {self._advice}".rstrip()) from error
        if isinstance(error, DeviceLostError):
            raise DeviceLostError(
                f"{device} was lost while {activity}: {cause}. "
                "Close what was loaded on it, and load that again."
            ) from error
        raise BackendError(
            f"The {self._info.backend} backend failed on {device} while {activity}: "
            f"{type(error).__name__}: {cause}."
        ) from error


def unpin(error: BaseException) -> None:
    """Clears the variables of the calls that `error` ended, which would keep buffers alive for as
    long as anyone holds it. Its traceback still prints."""
    pending, seen = [error], {id(error)}
    while pending:
        link = pending.pop()
        frames = _frames(link)
        # An earlier error whose handler is still running belongs to our caller.
        if link is not error and frames and not _clear(frames[0]):
            continue
        for frame in frames:
            _clear(frame)
        if isinstance(link, AttributeError):
            link.obj = None  # It is whatever lacked the attribute, which may be a buffer.
        members = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        for earlier in (link.__cause__, link.__context__, *members):
            if earlier is not None and id(earlier) not in seen:
                seen.add(id(earlier))
                pending.append(earlier)


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _clear(frame: FrameType) -> bool:
    try:
        frame.clear()
    except RuntimeError:  # It is still running.
        return False
    _ = frame.f_locals  # Before Python 3.13 this is a copy, which reading brings up to date.
    return True


def _from_signal_handler(error: Exception) -> bool:
    """A handler's exception, such as a timeout, only passes through the backend. A handler is
    known by its arguments, one of which is the frame that it interrupted."""
    for interrupted, frame in itertools.pairwise(_frames(error)):
        names, rest, _, values = inspect.getargvalues(frame)
        extra = values.get(rest) if rest else ()
        arguments = [*map(values.get, names), *(extra if isinstance(extra, tuple) else ())]
        if any(argument is interrupted for argument in arguments):
            return True
    return False
