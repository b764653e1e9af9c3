"""Finds a model's files and presents them as one `Checkpoint`, in GGUF's terms."""

from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.gguf_file import read_metadata
from ferrule.weights.source import open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint", "read_metadata"]
