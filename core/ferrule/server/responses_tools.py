"""The tools of OpenAI's responses API as plain functions, which is all that a model knows."""

from __future__ import annotations

import json
import re
from typing import Annotated, Any

from pydantic import ConfigDict, Discriminator, Tag

from ferrule.server.bodies import Body, Many

ARGUMENT = "input"
"""The one that a custom tool has, as a function."""

_OPENING = re.compile(rf'\s*\{{\s*"{ARGUMENT}"\s*:\s*"')
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2}(?-i:\\u)|(?!d[89ab]))[0-9a-fA-F]{4})*+'
)
"""Of a JSON string. A surrogate pair is taken whole."""
_MAX_HELD = 64


class Echoed(Body):
    """A response gives its tools back as they came."""

    model_config = ConfigDict(extra="allow")


class Function(Echoed):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def function(self) -> dict[str, Any]:
        return self.model_dump(include={*Function.model_fields}, exclude_none=True)


class Format(Echoed):
    syntax: str = ""
    definition: str = ""


class Custom(Echoed):
    name: str
    description: str | None = None
    format: Format | None = None

    def function(self) -> dict[str, Any]:
        """Its grammar is shown and not enforced. It is all that Codex says of a patch's form."""
        text = {"type": "string"}
        if (form := self.format) and form.definition:
            text["description"] = f"Text in this {form.syntax} grammar:\n{form.definition}"
        parameters = {"type": "object", "properties": {ARGUMENT: text}, "required": [ARGUMENT]}
        return {"name": self.name, "description": self.description, "parameters": parameters}


class Hosted(Echoed):
    """Such as web search. Coding agents offer them to every model."""

    type: str


def tool_type(tool: object) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return str(kind) if kind in ("function", "custom", "namespace") else "hosted"


_Callable = Annotated[Function, Tag("function")] | Annotated[Custom, Tag("custom")]


class Namespace(Echoed):
    name: str
    tools: Many[Annotated[_Callable, Discriminator(tool_type)]]


Tool = Annotated[
    _Callable | Annotated[Namespace, Tag("namespace")] | Annotated[Hosted, Tag("hosted")],
    Discriminator(tool_type),
]


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class CustomInput:
    """Takes a custom tool's text out of the fragments of a call's arguments. Arguments of another
    shape are passed on as they are."""

    def __init__(self) -> None:
        self._held = ""
        self._state = "before"

    def feed(self, fragment: str, last: bool = False) -> str:
        text, self._held = self._held + fragment, ""
        if self._state == "before":
            if opening := _OPENING.match(text):
                self._state, text = "within", text[opening.end() :]
            elif len(text) > _MAX_HELD or (last and text.rstrip().endswith("}")):
                self._state = "other"
            else:
                self._held = text
        if self._state != "within":
            return text if self._state == "other" else ""
        characters = _CHARACTERS.match(text)
        assert characters
        self._held = text[characters.end() :]
        if self._held.startswith('"') or len(self._held) > _MAX_HELD:
            self._state = "after"
        return str(json.loads(f'"{characters[0]}"', strict=False))
