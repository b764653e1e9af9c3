"""Writes a checked schema, or a part of one, as the body of a Lark rule."""

import json
from typing import Any

from ferrule.text.documents import follow
from ferrule.text.grammar.schema import Schema
from ferrule.text.grammar.unfolding import DEFINITIONS, LISTS, MAPS, SINGLES


def json_rule(schema: Schema, spaced: bool = False) -> str:
    """With `spaced` it may be indented, but not without bound, or a model could get lost."""
    layout: dict[str, Any] = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
    if not spaced:
        layout = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
    body = schema if isinstance(schema, dict) else {"allOf": [schema]}
    # With \u escapes, a further key could spell a listed one and slip past its schema.
    if "\\u00" not in json.dumps(body, ensure_ascii=False):
        layout["json_allowed_escapes"] = 'nrbtf\\"'
    return f"%json {json.dumps({'x-guidance': layout, **body}, ensure_ascii=False)}"


def detached(part: Schema, root: Schema) -> Schema:
    """A part of `root` on its own, with a copy of each other part that it refers to."""
    names: dict[str, str] = {}
    pending: list[str] = []

    def moved(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        return {key: keyword(key, value) for key, value in node.items() if key not in DEFINITIONS}

    def keyword(key: str, value: Any) -> Any:
        if key == "$ref":
            if value not in names:
                names[value] = str(len(names))
                pending.append(value)
            return f"#/$defs/{names[value]}"
        if key in MAPS:
            return {name: moved(item) for name, item in value.items()}
        if key in LISTS:
            return list(map(moved, value))
        return moved(value) if key in SINGLES else value

    alone: Schema = moved(part)
    # The list grows while it is read.
    definitions = {names[reference]: moved(follow(reference, root)) for reference in pending}
    return alone | {"$defs": definitions} if isinstance(alone, dict) and definitions else alone
