"""The chat page: the files in `static`, and the defaults that it starts from."""

from __future__ import annotations

from importlib import resources

from fastapi import APIRouter, Response
from starlette.responses import JSONResponse

from ferrule.server.page.defaults import checked
from ferrule.server.refusals import Refusal

__all__ = ["routes"]

# Not from `mimetypes`, which on Windows may call a script plain text.
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' blob:",
    "connect-src 'self' http: https:",  # The user may turn on an MCP server at any address.
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # With no policy allowed, no string can become HTML.
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # Looking up a link's host would leak what the model wrote.
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def routes(defaults: object) -> APIRouter:
    """`defaults` is the JSON of --ui-config. A request's name never reaches the file system."""
    config = checked(defaults)
    files = {
        file.name: (file.read_bytes(), kind)
        for file in (resources.files(__name__) / "static").iterdir()
        if (kind := _TYPES.get(file.name.rpartition(".")[2]))
    }
    router = APIRouter()

    @router.api_route("/", methods=["GET", "HEAD"])
    async def index() -> Response:
        return await static("index.html")

    @router.api_route("/page/{name}", methods=["GET", "HEAD"])
    async def static(name: str) -> Response:
        if name not in files:
            raise Refusal(404, f"The page has no file {name:.200}.")
        data, kind = files[name]
        return Response(data, headers=_HEADERS, media_type=kind)

    @router.get("/ui-config")
    async def ui_config() -> Response:
        return JSONResponse(config, headers={"Cache-Control": "no-store"})

    return router
