"""Readers that pass a value on as JSON text, however the model spelled it."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ferrule.text.documents import dumps, follow
from ferrule.text.formats import GEMMA_QUOTE
from ferrule.text.parsing.parts import parse_json
from ferrule.text.parsing.scanner import Malformed, Reading, Scanner, Sink

_IN_STRING = re.compile(r'[^"\\]*')
_SCALAR = re.compile(r"[\w.+-]*")
_BETWEEN = re.compile(r"[\w.+\- \t\r\n,:]*")
_BARE = re.compile(r'[^{}\[\],:<"]*')
_NESTING = {"{": 1, "[": 1, "}": -1, "]": -1}
# Models put real line breaks in strings, which JSON forbids.
_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(0x20)}
# Templates print these as Python does, and models learn that.
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}


def json_value(scanner: Scanner, sink: Sink) -> Reading[None]:
    """Only finds where the value ends. Whether it is valid shows when it is parsed."""
    depth = 0
    while True:
        letter = yield from scanner.peek()
        if letter == '"':
            yield from _json_string(scanner, sink)
        elif letter in _NESTING:
            depth += _NESTING[letter]
            sink((yield from scanner.take()))
        elif letter and depth and _BETWEEN.fullmatch(letter):
            yield from scanner.span(_BETWEEN, sink)
        elif word := (yield from scanner.word(_SCALAR)):
            sink(_PYTHON.get(word, word))
        else:
            raise Malformed
        if depth <= 0:
            return


def whole_json(scanner: Scanner) -> Reading[Any]:
    parts: list[str] = []
    yield from scanner.blanks()
    yield from json_value(scanner, parts.append)
    return parse_json("".join(parts))


def _json_string(scanner: Scanner, sink: Sink) -> Reading[None]:
    sink((yield from scanner.take()))
    while True:
        yield from scanner.span(_IN_STRING, lambda text: sink(text.translate(_CONTROLS)))
        sink(letter := (yield from scanner.take()))
        if letter == '"':
            return
        sink((yield from scanner.take()))


def raw_string(scanner: Scanner, ends: tuple[str, ...], sink: Sink) -> Reading[None]:
    sink('"')
    yield from scanner.through(ends, lambda text: sink(dumps(text)[1:-1]))
    sink('"')


def gemma_object(scanner: Scanner, sink: Sink) -> Reading[None]:
    """JSON with bare keys and strings between quote tokens. Plain JSON passes as well."""
    depth = 0
    while True:
        yield from scanner.blanks()
        letter = yield from scanner.peek()
        if (yield from scanner.accept(GEMMA_QUOTE)):
            yield from raw_string(scanner, (GEMMA_QUOTE,), sink)
        elif letter == '"':
            yield from _json_string(scanner, sink)
        elif letter in _NESTING or letter in (",", ":"):
            depth += _NESTING.get(letter, 0)
            sink((yield from scanner.take()))
        elif word := (yield from scanner.word(_BARE)).strip():
            is_key = yield from scanner.sees(":")
            sink(dumps(word) if is_key else _PYTHON.get(word, word))
        else:
            raise Malformed
        if depth <= 0:
            return


def typed(text: str, types: set[str]) -> str:
    """An unquoted value as JSON. It is a string unless it reads as another of `types`."""
    spelled = _PYTHON.get(text.strip(), text.strip())
    try:
        value = parse_json(spelled)
    except Malformed:
        return dumps(text)
    fits = not types or "string" not in types or types & _TYPES[type(value)]
    return spelled if fits and not isinstance(value, str) else dumps(text)


def argument_types(parameters: Mapping[str, Any], key: str) -> set[str]:
    """The types that a tool's schema names for one argument. The schema may be anything."""
    found: set[str] = set()
    for schema in _branches(parameters, parameters):
        properties = schema.get("properties")
        if isinstance(properties, dict):
            for branch in _branches(properties.get(key), parameters):
                named = branch.get("type", [])
                found.update(map(str, named if isinstance(named, list) else [named]))
                listed = [branch["const"]] if "const" in branch else branch.get("enum")
                for value in listed if isinstance(listed, list) else ():
                    found |= _TYPES.get(type(value), set())
    return found


def _branches(schema: object, root: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    pending, seen = [schema], set()
    while pending:
        if isinstance(node := pending.pop(), dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            for keyword in ("anyOf", "oneOf", "allOf"):
                pending += node[keyword] if isinstance(node.get(keyword), list) else []
            if "$ref" in node:
                pending.append(follow(str(node["$ref"]), root))
