"""Serves many models from one port, each in a child process that is started on demand."""

from ferrule.server.router.catalog import Entry, find_models
from ferrule.server.router.endpoints import routes
from ferrule.server.router.pairing import projector_beside

__all__ = ["Entry", "find_models", "projector_beside", "routes"]
