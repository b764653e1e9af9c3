"""Words an MCP tool's result as the text that a model reads."""

from __future__ import annotations

import json

from mcp import types

from ferrule.server.tools.tool import Json


def answer(result: types.CallToolResult) -> Json:
    parts = [_text(block) for block in result.content]
    # A tool that has both is meant to say the same in each.
    has_text = any(isinstance(block, types.TextContent) for block in result.content)
    if result.structured_content is not None and not has_text:
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    text = "\n".join(parts)
    if result.is_error:
        return {"error": text or "The tool failed, and did not say why."}
    return {"plain_text_response": text}


def _text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text):
            return text
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.EmbeddedResource():
            return f"[resource: {block.resource.uri}]"
        case types.ResourceLink():
            return f"[resource: {block.uri}]"
        case _:
            return f"[{block.type} left out: {block.mime_type}]"
