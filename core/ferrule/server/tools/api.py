"""`/tools`, as llama-server has it. The client runs the loop between model and tool."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Literal

from fastapi import APIRouter, Request, Response

from ferrule.server.attended import Attended
from ferrule.server.bodies import Body, read
from ferrule.server.refusals import Refusal
from ferrule.server.tools.builtin import chosen
from ferrule.server.tools.config import launches
from ferrule.server.tools.tool import Json
from ferrule.server.tools.toolbox import Toolbox


class Call(Body):
    tool: str
    params: Json | None = None
    stream: Literal[False] | None = None


BODIES = {"/tools": Call}


def routes(builtin: Sequence[str], configs: Sequence[object]) -> APIRouter:
    """`builtin` has the names given to `--tools`, and `configs` the `mcpServers` documents."""
    toolbox = Toolbox(chosen(builtin), launches(configs))
    router = APIRouter(lifespan=lambda app: toolbox.running())

    @router.get("/tools")
    async def list_tools() -> Response:
        return _response([tool.entry() for tool in (await toolbox.tools()).values()])

    @router.post("/tools")
    async def call_tool(request: Request) -> Response:
        body = await read(request, Call)
        tool = (await toolbox.tools()).get(body.tool)
        if tool is None:
            raise Refusal(404, f"There is no tool {body.tool!r:.200}. See GET /tools.", "tool")

        async def answer() -> Response:
            return _response(await tool.call(body.params or {}))

        return Attended.giving(answer)

    return router


def _response(content: object) -> Response:
    """In ASCII, since a tool's text may hold half a surrogate pair, which UTF-8 cannot."""
    return Response(json.dumps(content), media_type="application/json")
