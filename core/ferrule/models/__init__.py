"""One file for each architecture, and beside it the layout of its safetensors."""

from ferrule.models.registry import find_architecture

__all__ = ["find_architecture"]
