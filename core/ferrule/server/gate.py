"""What every request passes first: who may ask, and the limit on how many there are."""

from __future__ import annotations

import contextlib
import re
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ferrule.server.refusals import Refusal
from ferrule.server.service import Service

HEALTH = "/health", "/v1/health"

_OWN_HOST = re.compile(r"(localhost|127(\.[0-9]+){3}|\[::1\])(:[0-9]+)?", re.IGNORECASE)


class Gate:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in HEALTH:
            return await self._app(scope, receive, send)
        with contextlib.ExitStack() as held:
            try:
                check = self._check_key if self._service.settings.api_keys else self._check_site
                check(Headers(scope=scope))
                if scope["method"] == "POST":
                    held.enter_context(self._service.admission())
            except Refusal as refusal:
                return await refusal.response(scope["path"])(scope, receive, send)
            await self._app(scope, receive, send)

    def _check_site(self, headers: Headers) -> None:
        """Any page in the user's browser can send to a local port, and by pointing a name of its
        own there, read the answer too."""
        host = headers.get("host", "")
        foreign = self._service.settings.loopback and not _OWN_HOST.fullmatch(host)
        if foreign or headers.get("origin", f"://{host}").partition("://")[2] != host:
            raise Refusal(403, "A foreign Host or Origin needs the server to have an --api-key.")

    def _check_key(self, headers: Headers) -> None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offers = headers.get("x-api-key", ""), bearer.strip() if scheme.lower() == "bearer" else ""
        keys = self._service.settings.api_keys
        if not any(
            secrets.compare_digest(offer.encode("latin-1"), key.encode())
            for offer in offers
            for key in keys
        ):
            raise Refusal(401, "The API key is missing or wrong.")
