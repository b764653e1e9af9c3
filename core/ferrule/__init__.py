"""Ferrule runs GGUF language models from Python. Start at `ferrule.runtime.load`."""

from ferrule.errors import (
    BackendError,
    ContextError,
    DeviceLostError,
    FerruleError,
    GraphError,
    InputError,
    ModelError,
    OutOfMemoryError,
)

__all__ = [
    "BackendError",
    "ContextError",
    "DeviceLostError",
    "FerruleError",
    "GraphError",
    "InputError",
    "ModelError",
    "OutOfMemoryError",
]
