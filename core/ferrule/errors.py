"""The errors that a user can cause. Each message says what is wrong, where, and what to do."""

import contextlib
from collections.abc import Iterator


class FerruleError(Exception):
    """The base of every error that a user can cause."""


class ModelError(FerruleError):
    """A model cannot be found, fetched, read or understood."""


class InputError(FerruleError, ValueError):
    """A prompt, a message, an option or an array is not acceptable."""


class ContextError(InputError):
    """A prompt does not fit the context."""

    def __init__(self, message: str, tokens: int | None = None, context: int | None = None) -> None:
        super().__init__(message)
        self.tokens = tokens
        """In the prompt. One far past the context is not read to its end, so this is a guess."""
        self.context = context


class GraphError(FerruleError, ValueError):
    """A graph breaks a rule of the IR."""


class BackendError(FerruleError):
    """A backend or device is missing, unusable, or unable to do what was asked."""


class OutOfMemoryError(BackendError):
    """A device cannot allocate what was asked. What it already holds stays usable."""


class DeviceLostError(BackendError):
    """A device has stopped working, and all that it held is gone."""


@contextlib.contextmanager
def located(where: str) -> Iterator[None]:
    """Says which of many inputs an error is about. The error keeps its class and its fields."""
    try:
        yield
    except InputError as error:
        error.args = (f"{where}: {error}",)
        raise
