"""A request of OpenAI's responses API, as a conversation and options."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from ferrule.server.bodies import Body, Many, Sampling
from ferrule.server.conversations import Content, joined, picture
from ferrule.server.openai_chat import ResponseFormat, effort_variables
from ferrule.server.service import Chat


class Text(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class Image(Body):
    type: Literal["input_image"]
    file_id: None = None  # The server stores no files.
    image_url: str


Part = Annotated[Text | Image, Field(discriminator="type")]


class Message(Body):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | Many[Part]


class Thought(Body):
    content: Many[Text] | None = None
    summary: Many[Text] | None = None


class Call(Body):
    call_id: str
    name: str
    arguments: str


class CallOutput(Body):
    call_id: str
    output: str | Many[Part]


def item_type(item: object) -> str:
    return str(item.get("type", "message")) if isinstance(item, dict) else ""


Item = Annotated[
    Annotated[Message, Tag("message")]
    | Annotated[Thought, Tag("reasoning")]
    | Annotated[Call, Tag("function_call")]
    | Annotated[CallOutput, Tag("function_call_output")],
    Discriminator(item_type),
]


class TextConfig(Body):
    format: ResponseFormat | None = None


class Reasoning(Body):
    effort: str | None = None


class NamedChoice(Body):
    type: Literal["function"]
    name: str


class ResponsesBody(Sampling):
    input: str | Annotated[Many[Item], Field(min_length=1)]
    instructions: str | None = None
    tools: Many[dict[str, Any]] | None = None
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
            if turns and _role(item) == _role(turns[-1][0]) == "assistant":  # One reply's parts.
                turns[-1].append(item)
            else:
                turns.append([item])
        variables = effort_variables(self.reasoning.effort if self.reasoning else None)
        return Chat([*map(_message, turns)], variables | (self.chat_template_kwargs or {}))

    def options(self) -> dict[str, Any]:
        # Coding agents offer hosted tools, such as web search, to every model.
        functions = [
            {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
            for tool in self.tools or ()
            if tool.get("type") == "function"
        ]
        choice: object = self.tool_choice
        if isinstance(choice, NamedChoice):
            choice = {"type": "function", "function": {"name": choice.name}}
        form = self.text.format if self.text else None
        schema = form.schema_to_hold("text.format") if form else None
        return super().options() | {
            "json_schema": self.json_schema if schema is None else schema,
            "tools": functions,
            "tool_choice": choice,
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
        {"id": x.call_id, "function": {"name": x.name, "arguments": x.arguments}}
        for x in turn
        if isinstance(x, Call)
    ]
    return {
        "role": _role(first),
        "content": joined(_joined(x.content) for x in turn if isinstance(x, Message)),
        "reasoning_content": "".join(thoughts) or None,
        "tool_calls": calls or None,
    }


def _joined(content: str | Sequence[Part]) -> Content:
    if isinstance(content, str):
        return content
    return joined((picture(x.image_url) if isinstance(x, Image) else x.text for x in content), "")
