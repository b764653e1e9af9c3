"""The grammar of tool calls in a family's own syntax, with arguments held to their schemas.

Where a syntax that is not JSON cannot express a schema, that one value is written as JSON.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from ferrule.errors import InputError
from ferrule.text.documents import follow
from ferrule.text.formats import GEMMA_QUOTE, Calls, Tags
from ferrule.text.grammar.json_rules import detached, json_rule
from ferrule.text.grammar.lark import Lark, literal, up_to
from ferrule.text.grammar.schema import Schema, enforceable
from ferrule.text.grammar.tally import Tally
from ferrule.text.grammar.unfolding import DEFINITIONS

_OBJECT = {"type", "properties", "required", "additionalProperties"}
_MAX_NESTING = 4


class CallGrammar:
    def __init__(self, form: Calls, tools: Mapping[str, dict[str, Any]], parallel: bool) -> None:
        self.quoted: set[tuple[str, str]] = set()
        """The tool and key of each tagged argument that is written as JSON."""
        self._form, self._lark = form, Lark()
        self._root: dict[str, Any] = {}
        self._tally = Tally("The tools' schemas")
        bodies = [self._body(name, schema) for name, schema in tools.items()]
        lead = form.open if form.end else form.trigger + form.open
        call = self._lark.rule(f"({' | '.join(bodies)}) {literal(form.close)}")
        more = f"({literal(form.between + lead)} {call})*" if parallel and not form.single else ""
        first = literal(form.trigger + form.begin + form.open)
        self.lark = self._lark.text(f"{first} {call} {more} {literal(form.end)}")

    def _body(self, name: str, parameters: dict[str, Any]) -> str:
        form, lark = self._form, self._lark
        root = self._root = enforceable(parameters, f"The schema of the tool {name!r}", self._tally)
        if root.keys() <= _OBJECT and root.get("properties") == {} and not root.get("required"):
            root.setdefault("additionalProperties", False)
        if isinstance(form.body, Tags):
            return f"{literal(name + form.name_end)} {self._tagged(name, form.body)}"
        if form.body == "gemma" and (members := self._members(root)) is not None:
            return f'{literal(name)} "{{" {self._gemma_members(members, 0)} "}}"'
        arguments = lark.rule(json_rule({"type": "object", **root}))
        if form.body == "envelope":
            head = literal(f'{{"name": "{name}", "{form.arguments_key}":')
            return f'{lark.terminal(head + " / ?/")} {arguments} "}}"'
        if form.body == "harmony":
            to, channel = literal(f" to=functions.{name}"), literal("<|channel|>commentary")
            head = (
                f'({to} {channel} | {channel} {to}) (" "? "<|constrain|>"? "json")? "<|message|>"'
            )
        elif form.body == "gemma":
            head = literal(name)
        else:
            call_id = f"({literal(form.id_tag)} /[A-Za-z0-9]{{9}}/)?" if form.id_tag else ""
            head = f"{literal(name)} {call_id} {literal(form.name_end)}"
        return f"{lark.terminal(head)} {arguments}"

    def _tagged(self, name: str, tags: Tags) -> str:
        members = self._members(self._root)
        if members is None or any(tags.key_close.strip() in key for key, _, _ in members):
            raise InputError(
                f"The schema of the tool {name!r} cannot be enforced: this model writes arguments "
                'one by one, so at its top it may only have "properties" with plain names, '
                '"required" and "additionalProperties".'
            )
        items = []
        for key, schema, required in members:
            value = self._string(schema, tags.value_close)
            if value is None:
                self.quoted.add((name, key))
                # Qwen's template prints a flag as Python does, so the model may too.
                python = ' | "True" | "False"' if schema == {"type": "boolean"} else ""
                value = f"({self._json(schema)}{python}) {literal(tags.value_close)}"
            head = literal(tags.key_open + key + tags.key_close + tags.value_open)
            items.append(f"({head} {value}){'' if required else '?'}")
        return " ".join([*items, literal(tags.end)])

    def _gemma_value(self, given: Schema, depth: int) -> str:
        schema = self._resolved(given)
        if (string := self._string(schema, GEMMA_QUOTE)) is not None:
            return f"{literal(GEMMA_QUOTE)} {string}"
        # References can multiply a schema, so they are unfolded only so far.
        inner = depth + (1 if schema is given else _MAX_NESTING // 2)
        if isinstance(schema, dict) and depth < _MAX_NESTING:
            members = self._members(schema) if schema.get("type") == "object" else None
            if members:
                return f'"{{" {self._gemma_members(members, inner)} "}}"'
            if schema.keys() == {"type", "items"} and schema["type"] == "array" and schema["items"]:
                item = self._lark.rule(self._gemma_value(schema["items"], inner))
                return f'"[" ({item} ("," {item})*)? "]"'
        return self._json(given)

    def _gemma_members(self, members: list[tuple[str, Schema, bool]], depth: int) -> str:
        """Sorted, as the template shows them. Only those after the first one have a comma."""
        first = later = '""'
        for key, schema, required in sorted(members, key=lambda m: m[0].lower(), reverse=True):
            name = key if re.fullmatch(r"[\w.$-]+", key) else json.dumps(key, ensure_ascii=False)
            item = self._lark.rule(f"{literal(name + ':')} {self._gemma_value(schema, depth)}")
            first = self._lark.rule(f"{item} {later}" + ("" if required else f" | {first}"))
            later = self._lark.rule(f'("," {item}){"" if required else "?"} {later}')
        return first

    def _members(self, given: Schema) -> list[tuple[str, Schema, bool]] | None:
        """The key, schema and need of each member, if an object's schema says nothing else."""
        schema = self._resolved(given)
        if not isinstance(schema, dict) or not schema.keys() <= _OBJECT | DEFINITIONS:
            return None
        if schema.get("type", "object") != "object":
            return None
        listed, required = schema.get("properties", {}), schema.get("required", [])
        other = schema.get("additionalProperties", True)
        keys = dict.fromkeys([*listed, *required])
        members = [(key, listed.get(key, other), key in required) for key in keys]
        return [member for member in members if member[1] is not False or member[2]]

    def _string(self, given: Schema, end: str) -> str | None:
        """An unquoted string and the `end` after it, if that can express the schema."""
        schema = self._resolved(given)
        if not isinstance(schema, dict) or schema.get("type", "string") != "string":
            return None
        keys = schema.keys() - {"type"}
        if keys in ({"enum"}, {"const"}):
            words = schema.get("enum", [schema.get("const")])
            if words and all(isinstance(w, str) and end.strip() not in w for w in words):
                return self._lark.terminal(f"({' | '.join(map(literal, words))}) {literal(end)}")
        elif "type" in schema and keys <= {"minLength", "maxLength"}:
            least, most = schema.get("minLength", 0), schema.get("maxLength")
            if most is None or least <= most:
                return self._lark.terminal(up_to(end, least, most))
        return None

    def _resolved(self, schema: Schema) -> Schema:
        if isinstance(schema, dict) and schema.keys() - DEFINITIONS == {"$ref"}:
            target: Schema = follow(schema["$ref"], self._root)
            return target
        return schema

    def _json(self, schema: Schema) -> str:
        body = json_rule(detached(schema, self._root))
        self._tally.add("characters of schemas, as copied for each argument", len(body))
        return self._lark.rule(body)
