"""One file for each architecture."""

from ferrule.models.registry import find_architecture

__all__ = ["find_architecture"]
