"""A request of OpenAI's responses API, as a conversation and options."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from ferrule.server import log
from ferrule.server.bodies import Body, Many, Sampling
from ferrule.server.conversations import NO_DOCUMENT, Content, forced, joined, picture
from ferrule.server.openai_chat import ResponseFormat, effort_variables
from ferrule.server.refusals import Refusal
from ferrule.server.responses_tools import (
    ARGUMENT,
    Custom,
    Function,
    Hosted,
    Namespace,
    Tool,
    flat_name,
)
from ferrule.server.service import Chat

_HOSTED = re.compile(r"(?!function_|custom_)\w+_(call|output)|mcp_\w+")
"""The types of the items that another server's own tools left in the history."""


class Text(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class Image(Body):
    type: Literal["input_image"]
    file_id: None = None  # The server stores no files.
    image_url: str


class File(Body):
    type: Literal["input_file"]

    @property
    def text(self) -> str:
        return NO_DOCUMENT


Part = Annotated[Text | Image, Field(discriminator="type")]
OutputPart = Annotated[Text | Image | File, Field(discriminator="type")]


class Message(Body):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | Many[Part]


class Thought(Body):
    content: Many[Text] | None = None
    summary: Many[Text] | None = None


class Call(Body):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCall(Body):
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    @property
    def arguments(self) -> dict[str, str]:
        return {ARGUMENT: self.input}


class CallOutput(Body):
    call_id: str
    output: str | Many[OutputPart]


def item_type(item: object) -> str:
    kind = str(item.get("type") or "message") if isinstance(item, dict) else ""
    return "web_search_call" if _HOSTED.fullmatch(kind) else kind


Item = Annotated[
    Annotated[Message, Tag("message")]
    | Annotated[Thought, Tag("reasoning")]
    | Annotated[Call, Tag("function_call")]
    | Annotated[CallOutput, Tag("function_call_output")]
    | Annotated[CustomCall, Tag("custom_tool_call")]
    | Annotated[CallOutput, Tag("custom_tool_call_output")]
    | Annotated[Hosted, Tag("web_search_call")],
    Discriminator(item_type),
]


class TextConfig(Body):
    format: ResponseFormat | None = None


class Reasoning(Body):
    effort: str | None = None


class NamedChoice(Body):
    type: str
    name: str | None = None


class ResponsesBody(Sampling):
    input: str | Annotated[Many[Item], Field(min_length=1)]
    instructions: str | None = None
    tools: Many[Tool] | None = None
    tool_choice: str | NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: Reasoning | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    # The server stores no responses.
    previous_response_id: None = None
    conversation: None = None
    prompt: None = None
    background: Literal[False] | None = None
    top_logprobs: Literal[0] | None = None

    def chat(self) -> Chat:
        given = self.input
        items = [Message(role="user", content=given)] if isinstance(given, str) else given
        first = [Message(role="system", content=self.instructions)] if self.instructions else []
        turns: list[list[Item]] = []
        for item in [*first, *items]:
            if isinstance(item, Hosted):
                continue
            if turns and _role(item) == _role(turns[-1][0]) == "assistant":  # One reply's parts.
                turns[-1].append(item)
            else:
                turns.append([item])
        variables = effort_variables(self.reasoning.effort if self.reasoning else None)
        return Chat([*map(_message, turns)], variables | (self.chat_template_kwargs or {}))

    def callables(self) -> list[tuple[str | None, Function | Custom]]:
        """The tools that the client runs, each with its namespace."""
        found: list[tuple[str | None, Function | Custom]] = []
        for tool in self.tools or ():
            if isinstance(tool, Namespace):
                found += [(tool.name, member) for member in tool.tools]
            elif not isinstance(tool, Hosted):
                found.append((None, tool))
        return found

    def _choice(self) -> object:
        choice, tools = self.tool_choice, self.callables()
        # A choice names no namespace, and a tool outside any comes first.
        names = {x.name: flat_name(space, x.name) for space, x in tools}
        names |= {x.name: x.name for space, x in tools if space is None}
        if not isinstance(choice, NamedChoice):
            return forced(None, names) if choice == "required" else choice
        if choice.type == "allowed_tools":
            raise Refusal(
                400, "Ferrule has no allowed_tools. Send only those tools.", "tool_choice"
            )
        name = choice.name or choice.type
        return forced(names.get(name, name), names.values())

    def options(self) -> dict[str, Any]:
        log.dropped(tool.type for tool in self.tools or () if isinstance(tool, Hosted))
        functions = [
            {"type": "function", "function": x.function() | {"name": flat_name(space, x.name)}}
            for space, x in self.callables()
        ]
        form = self.text.format if self.text else None
        schema = form.schema_to_hold("text.format") if form else None
        return super().options() | {
            "json_schema": self.json_schema if schema is None else schema,
            "tools": functions,
            "tool_choice": self._choice(),
            "parallel_tool_calls": self.parallel_tool_calls,
        }


def _role(item: Item) -> str:
    if isinstance(item, Message):
        return item.role
    return "tool" if isinstance(item, CallOutput) else "assistant"


def _message(turn: list[Item]) -> dict[str, Any]:
    if isinstance(first := turn[0], CallOutput):
        return {"role": "tool", "tool_call_id": first.call_id, "content": _joined(first.output)}
    thoughts = (
        p.text for x in turn if isinstance(x, Thought) for p in x.content or x.summary or ()
    )
    calls = [
        {
            "id": x.call_id,
            "function": {"name": flat_name(x.namespace, x.name), "arguments": x.arguments},
        }
        for x in turn
        if isinstance(x, Call | CustomCall)
    ]
    return {
        "role": _role(first),
        "content": joined(_joined(x.content) for x in turn if isinstance(x, Message)),
        "reasoning_content": "".join(thoughts) or None,
        "tool_calls": calls or None,
    }


def _joined(content: str | Sequence[OutputPart]) -> Content:
    if isinstance(content, str):
        return content
    return joined((picture(x.image_url) if isinstance(x, Image) else x.text for x in content), "")
