"""A request of Anthropic's messages API, as a conversation and options."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from ferrule.server import log
from ferrule.server.bodies import Body, Many, Sampling
from ferrule.server.conversations import NO_DOCUMENT, Content, forced, joined, picture
from ferrule.server.refusals import Refusal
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


class PlainText(Body):
    type: Literal["text"]
    content: str = Field(alias="data")


class Blocks(Body):
    type: Literal["content"]
    content: str | Many[Annotated[Text | Image, Field(discriminator="type")]]


class File(Body):
    type: Literal["base64", "url", "file"]


class Document(Body):
    type: Literal["document"]
    source: Annotated[PlainText | Blocks | File, Field(discriminator="type")]
    title: str | None = None
    context: str | None = None

    def content(self) -> Content:
        if isinstance(self.source, File):
            return NO_DOCUMENT
        return joined([*filter(None, (self.title, self.context)), _joined(self.source.content)])


class Hosted(Body):
    """What another server's own tools left in the history."""

    type: Literal["server_tool_use", "web_search_tool_result", "web_fetch_tool_result"]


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


Returned = Annotated[Text | Image | Document | ToolReference, Field(discriminator="type")]


class ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[Returned] | None = None


Block = Annotated[
    Text | Image | Document | Thought | ToolUse | ToolResult | Hosted, Field(discriminator="type")
]


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Block]

    def plain(self) -> list[dict[str, Any]]:
        """Each result of a tool becomes a message of its own, ahead of the rest."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        blocks = self.content
        # What a tool read comes back with every later turn, so that is only left out.
        from_tool = any(isinstance(x, ToolResult) for x in blocks)
        if not from_tool and any(
            isinstance(x, Document) and isinstance(x.source, File) for x in blocks
        ):
            message = "Ferrule reads no PDF or other file. Send the document's text."
            raise Refusal(400, message, "messages")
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
            "content": _joined([x for x in blocks if isinstance(x, Text | Image | Document)]),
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

    @property
    def hosted(self) -> bool:
        """Such as web search. Agents offer them to every model."""
        return self.type not in (None, "custom")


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
        own = (tool for tool in self.tools or () if not tool.hosted)
        described = (tool.model_dump(exclude_none=True) for tool in own)
        renamed = ({_NAMES.get(key, key): value for key, value in x.items()} for x in described)
        return [{"type": "function", "function": function} for function in renamed]

    def options(self) -> dict[str, Any]:
        options = super().options() | {"tools": self.functions()}
        log.dropped(tool.name for tool in self.tools or () if tool.hosted)
        if choice := self.tool_choice:
            options["tool_choice"] = choice.type
            if choice.type in ("any", "tool"):
                names = [tool["function"]["name"] for tool in options["tools"]]
                options["tool_choice"] = forced(
                    None if choice.type == "any" else choice.name, names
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
    return joined(map(_content, content or ()))


def _content(block: Returned) -> Content:
    if isinstance(block, Document):
        return block.content()
    return picture(block.source.url) if isinstance(block, Image) else block.text
