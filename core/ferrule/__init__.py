"""Ferrule runs GGUF language models from Python. Start at `ferrule.runtime.load`."""

from ferrule.errors import (
    BackendError,
    ContextError,
    FerruleError,
    GraphError,
    InputError,
    ModelError,
)

__all__ = ["BackendError", "ContextError", "FerruleError", "GraphError", "InputError", "ModelError"]
