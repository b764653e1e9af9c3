"""Tools that a client may list and call: a few built in, and those of MCP servers."""

from ferrule.server.tools.api import routes

__all__ = ["routes"]
