"""What goes wrong in a request, in the form that its client expects."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from starlette.responses import JSONResponse

from ferrule.errors import BackendError, ContextError, FerruleError, InputError, ModelError
from ferrule.server import log

_KINDS = {
    400: ("invalid_request_error", "invalid_request_error"),
    401: ("authentication_error", "authentication_error"),
    403: ("permission_error", "permission_error"),
    404: ("not_found_error", "not_found_error"),
    405: ("invalid_request_error", "invalid_request_error"),
    413: ("invalid_request_error", "request_too_large"),
    429: ("rate_limit_error", "rate_limit_error"),
    500: ("server_error", "api_error"),
    503: ("unavailable_error", "overloaded_error"),
}
"""By status: OpenAI's and llama-server's name, and Anthropic's."""


@dataclass(eq=False)
class Refusal(Exception):
    status: int
    message: str
    field: str | None = None
    kind: str | None = None
    code: str | None = None
    """In place of the status, which is what llama-server gives."""

    @classmethod
    def of(cls, error: Exception, running: bool = False) -> Refusal:
        """Until it is `running`, a `ModelError` says that the request does not suit the model."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, ContextError):
            return cls(
                400, _too_long(error), None, "exceed_context_size_error", "context_length_exceeded"
            )
        if isinstance(error, InputError) or (isinstance(error, ModelError) and not running):
            return cls(400, str(error))
        if isinstance(error, FerruleError):
            return cls(503 if isinstance(error, BackendError) else 500, str(error))
        return cls(500, "The server failed. Its log has the cause.")

    def body(self, path: str) -> dict[str, Any]:
        usual, anthropic = _KINDS[self.status]
        if is_anthropic(path):
            return {"type": "error", "error": {"type": anthropic, "message": self.message}}
        kind = self.kind or usual
        return {
            "error": {
                "code": self.code or self.status,
                "message": self.message,
                "type": kind,
                "param": self.field,
            }
        }

    def response(self, path: str) -> JSONResponse:
        log.failed(self.message)
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return JSONResponse(self.body(path), self.status, headers.get(self.status))


def _too_long(error: ContextError) -> str:
    """Claude Code and opencode compact a session on these very words."""
    if error.tokens is None or error.context is None:
        return f"prompt is too long: {error}"
    return (
        f"prompt is too long: {error.tokens} tokens > {error.context} maximum. Shorten it, or "
        "start the server with a larger -c."
    )


def is_anthropic(path: str) -> bool:
    return path.startswith("/v1/messages")
