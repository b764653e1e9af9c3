"""Checks the tools that a caller offers, and puts them in the form that templates read."""

import hashlib
import re
import string
from array import array
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ferrule.errors import InputError
from ferrule.text.documents import json_copy

Tool = dict[str, Any]
NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
MAX_ARGUMENTS = 1 << 25
"""The characters in one call's."""
_MODES = ("auto", "none", "required")
_EXAMPLE = '{"type": "function", "function": {"name": "add", "parameters": {...}}}'


def plain_tools(tools: object) -> list[Tool]:
    """A copy in OpenAI's form, in which every function has a description and parameters."""
    if not isinstance(tools, list | tuple):
        raise InputError(f"tools must be a list such as [{_EXAMPLE}], not {tools!r:.80}.")
    named: dict[str, Tool] = {}
    for index, tool in enumerate(json_copy(tools, "tools")):
        function = _function(tool, f"tools[{index}]")
        if function["name"] in named:
            raise InputError(f"tools has two tools named {function['name']!r}.")
        named[function["name"]] = {"type": "function", "function": function}
    return list(named.values())


def _function(tool: Any, where: str) -> dict[str, Any]:
    given = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(given, dict) or tool.get("type", "function") != "function":
        raise InputError(f"{where} must be a function such as {_EXAMPLE}, not {tool!r:.80}.")
    function = {key: value for key, value in given.items() if value is not None and key != "type"}
    name = function.get("name")
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise InputError(
            f'{where} needs a "name" of 1 to 128 letters, digits and _.:/-, not {name!r:.80}.'
        )
    # Without its schema, a tool would quietly take no arguments.
    for key, value in function.items():
        stray = "parameters" not in function and isinstance(value, dict) and "properties" in value
        if stray or key in ("input_schema", "inputSchema"):
            raise InputError(f'{where} has "{key:.80}". Give the schema as "parameters".')
    if not isinstance(function.setdefault("description", ""), str):
        raise InputError(f'{where} has a "description" that is not a string.')
    schema = function.setdefault("parameters", {"type": "object", "properties": {}})
    if (
        not isinstance(schema, dict)
        or schema.get("type", "object") != "object"
        or not isinstance(schema.get("properties", {}), dict)
    ):
        raise InputError(
            f'{where} needs "parameters" that are the schema of an object, not {schema!r:.80}.'
        )
    return function


def plain_choice(choice: object, tools: list[Tool]) -> str | Tool:
    """One of the modes, or OpenAI's form of a named tool."""
    if isinstance(choice, str) and choice in _MODES:
        if choice == "required" and not tools:
            raise InputError('tool_choice is "required", but there are no tools.')
        return choice
    name = choice.get("function", choice) if isinstance(choice, Mapping) else choice
    name = name.get("name") if isinstance(name, Mapping) else name
    if not isinstance(name, str) or all(tool["function"]["name"] != name for tool in tools):
        raise InputError(
            f'tool_choice must be "auto", "none", "required" or the name of one of the tools, '
            f"not {choice!r:.80}."
        )
    return {"type": "function", "function": {"name": name}}


def callable_tools(
    tools: Iterable[Mapping[str, Any]], choice: str | Mapping[str, Any] | None
) -> dict[str, dict[str, Any]]:
    """The schema of each tool that `choice` leaves. Both are plain."""
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    if isinstance(choice, Mapping):
        return {choice["function"]["name"]: schemas[choice["function"]["name"]]}
    return {} if choice == "none" else schemas


def call_ids(prompt: list[int]) -> Callable[[int], str]:
    """Ids that differ between turns, but not between runs, so that a seeded reply repeats."""
    turn = hashlib.blake2b(array("q", prompt)).digest()
    return lambda index: short_id(turn + str(index).encode())


def short_id(seed: bytes) -> str:
    """Nine letters and digits, which every template takes."""
    alphabet = string.ascii_letters + string.digits
    return "".join(alphabet[byte % len(alphabet)] for byte in hashlib.blake2b(seed).digest()[:9])
