"""The HTTP server. It needs the `serve` extra."""
