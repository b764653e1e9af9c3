"""Ferrule runs GGUF language models from Python. Start with `from ferrule import runtime`."""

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
    "__version__",
]

__version__ = "0.1.0"
