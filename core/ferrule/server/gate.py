"""What every request passes first: who may ask, and the limit on how many there are."""

from __future__ import annotations

import re
import secrets
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ferrule.server.refusals import Refusal

HEALTH = "/health", "/v1/health"

_OWN_HOST = re.compile(r"(localhost|127(\.[0-9]+){3}|\[::1\])(:[0-9]+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Access:
    loopback: bool
    api_keys: tuple[str, ...]
    origins: tuple[str, ...]
    """The other sites whose pages may use it, but for its tools."""
    max_requests: int


class Gate:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access
        self._admitted = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in HEALTH:
            return await self._app(scope, receive, send)
        counts, most = scope["method"] == "POST", self._access.max_requests
        try:
            self._check(scope)
            if counts and self._admitted >= most:
                raise Refusal(429, f"The server already has {most:,} requests. Try again shortly.")
        except Refusal as refusal:
            return await refusal.response(scope["path"])(scope, receive, send)
        self._admitted += counts  # From before its body is read until its answer has been sent.
        try:
            await self._app(scope, receive, send)
        finally:
            self._admitted -= counts

    def _check(self, scope: Scope) -> None:
        path, headers, access = scope["path"], Headers(scope=scope), self._access
        if path.startswith("/tools") and self._is_foreign(headers, ()):
            raise Refusal(403, "Tools are not for a foreign Host or Origin.")
        if not access.api_keys and self._is_foreign(headers, access.origins):
            raise Refusal(403, "A foreign Host needs --api-key; an Origin, that or --cors-origins.")
        is_page = scope["method"] in ("GET", "HEAD") and (path == "/" or path.startswith("/page/"))
        if access.api_keys and not is_page and not self._has_key(headers):
            raise Refusal(401, "The API key is missing or wrong.")

    def _is_foreign(self, headers: Headers, welcome: tuple[str, ...]) -> bool:
        """Any page in the user's browser can send to a local port, and by pointing a name of its
        own there, read the answer too."""
        host = headers.get("host", "")
        origin = headers.get("origin", f"://{host}")
        if self._access.loopback and not _OWN_HOST.fullmatch(host):
            return True
        return origin.partition("://")[2] != host and not {origin, "*"}.intersection(welcome)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offers = headers.get("x-api-key", ""), bearer.strip() if scheme.lower() == "bearer" else ""
        return any(
            secrets.compare_digest(offer.encode("latin-1"), key.encode())
            for offer in offers
            for key in self._access.api_keys
        )
