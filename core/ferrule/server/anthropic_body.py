"""A request of Anthropic's messages API, as a conversation and options."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from ferrule.server.bodies import Body, Many, Sampling
from ferrule.server.conversations import Content, joined, picture
from ferrule.server.service import Chat


class Text(Body):
    type: Literal["text"]
    text: str


class Data(Body):
    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class Link(Body):
    type: Literal["url"]
    url: str


class Image(Body):
    type: Literal["image"]
    source: Annotated[Data | Link, Field(discriminator="type")]


class Thought(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolReference(Body):
    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


Returned = Annotated[Text | Image | ToolReference, Field(discriminator="type")]


class ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[Returned] | None = None


Block = Annotated[Text | Image | Thought | ToolUse | ToolResult, Field(discriminator="type")]


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Block]

    def plain(self) -> list[dict[str, Any]]:
        """Each result of a tool becomes a message of its own, ahead of the rest."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        blocks = self.content
        results = [
            {"role": "tool", "tool_call_id": block.tool_use_id, "content": _joined(block.content)}
            for block in blocks
            if isinstance(block, ToolResult)
        ]
        calls = [
            {"id": x.id, "type": "function", "function": {"name": x.name, "arguments": x.input}}
            for x in blocks
            if isinstance(x, ToolUse)
        ]
        rest = {
            "role": self.role,
            "content": _joined([block for block in blocks if isinstance(block, Text | Image)]),
            "reasoning_content": "".join(x.thinking for x in blocks if isinstance(x, Thought))
            or None,
            "tool_calls": calls or None,
        }
        return results if results and len(results) == len(blocks) else [*results, rest]


class Tool(Body):
    name: str
    description: str | None = None
    type: str | None = Field(None, exclude=True)
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class Format(Body):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    format: Format | None = None


class MessagesBody(Sampling):
    messages: Annotated[Many[Message], Field(min_length=1)]
    system: str | Many[Text] | None = None
    tools: Many[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None

    def chat(self) -> Chat:
        system = [{"role": "system", "content": _joined(self.system)}] if self.system else []
        thinking = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        return Chat([*system, *(x for message in self.messages for x in message.plain())], thinking)

    def functions(self) -> list[dict[str, Any]]:
        # The others are hosted, such as web search, and agents offer them to every model.
        own = (tool for tool in self.tools or () if tool.type in (None, "custom"))
        described = (tool.model_dump(exclude_none=True) for tool in own)
        renamed = ({_NAMES.get(key, key): value for key, value in x.items()} for x in described)
        return [{"type": "function", "function": function} for function in renamed]

    def options(self) -> dict[str, Any]:
        options = super().options() | {"tools": self.functions()}
        if choice := self.tool_choice:
            named = {"type": "function", "function": {"name": choice.name}}
            options["tool_choice"] = {"any": "required", "tool": named}.get(
                choice.type, choice.type
            )
            options["parallel_tool_calls"] = not choice.disable_parallel_tool_use
        if self.thinking and self.thinking.budget_tokens is not None:
            options["reasoning_budget"] = self.thinking.budget_tokens
        if form := (self.output_config and self.output_config.format) or self.output_format:
            options["json_schema"] = form.definition
        return options


_NAMES = {"input_schema": "parameters"}


def _joined(content: str | Sequence[Returned] | None) -> Content:
    if isinstance(content, str):
        return content
    return joined(picture(x.source.url) if isinstance(x, Image) else x.text for x in content or ())
