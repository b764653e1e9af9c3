"""What `stream=True` gives."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator
from typing import Generic, Self, TypeVar

T = TypeVar("T")


class Stream(Generic[T]):
    """An iterator of pieces. Closing it, leaving its `with` or dropping it cancels the work."""

    def __init__(
        self, pieces: Generator[T, None, None], cancel: Callable[[], None] = lambda: None
    ) -> None:
        self._pieces, self._cancel = pieces, cancel
        self._closed = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            piece = next(self._pieces)
            if not self._closed:
                return piece
        except ValueError:  # A generator's word for another thread that is closing it.
            if not self._closed:
                raise
        self.close()
        raise StopIteration

    def close(self) -> None:
        """Any thread may call it. One that is reading stops after the step in progress."""
        self._closed = True
        self._cancel()
        with contextlib.suppress(ValueError):  # It is being read, and its reader will close it.
            self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
