"""Checks that all of a JSON schema can be enforced.

llguidance passes over keywords that it does not know, and misreads a few that it does. So it is
given a copy that holds only what is known to be enforced, and anything else is refused.
"""

import json
from typing import Any
from urllib.parse import unquote

from ferrule.errors import InputError
from ferrule.text.documents import dumps, follow
from ferrule.text.grammar.numbers import MAX_NUMBER, inclusive, width_as_bounds
from ferrule.text.grammar.tally import Tally
from ferrule.text.grammar.unfolding import (
    DEFINITIONS,
    LISTS,
    MAPS,
    MAX_CHAIN,
    SINGLES,
    unfolded_size,
)
from ferrule.text.grammar.unions import is_tagged

MAX_PROPERTIES = 1_000
MAX_ITEMS = 10_000
MAX_PATTERN = 8_192
_MAX_PATH = 4_096
"""Each subschema has a copy of its path, and so has each reference to an anchor."""

_ANNOTATIONS = {
    *("$schema", "$comment", "title", "description", "default", "examples", "example"),
    *("deprecated", "readOnly", "writeOnly", "contentMediaType", "contentEncoding"),
    *("discriminator", "nullable", "markdownDescription", "enumDescriptions"),
}
_WITHOUT_EFFECT = [
    *(("uniqueItems", False), ("propertyNames", {"type": "string"})),
    *(("format", "float"), ("format", "double")),
]
_FORMATS = "date-time time date duration email hostname ipv4 ipv6 uuid uri".split()  # noqa: SIM905
_TYPES = ["null", "boolean", "number", "string", "array", "object"]
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_COUNTS = {"minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"}
_PLAIN = {"type", "$ref", "enum", "const", "pattern", "format", "required", *_BOUNDS, *_COUNTS}
_KEYED = ("properties", "required")
_BRANCHING = {"anyOf", "$ref", "enum", "const"}

Schema = dict[str, Any] | bool


def enforceable(schema: dict[str, Any], name: str, tally: Tally) -> dict[str, Any]:
    """`schema` without its annotations. Every `$ref` in it is a pointer from its root."""
    return _Checker(name, schema, tally).run()


class _Checker:
    def __init__(self, name: str, root: dict[str, Any], tally: Tally) -> None:
        self._name, self._root, self._tally = name, root, tally
        self._nodes: list[dict[str, Any]] = []
        self._references: list[tuple[dict[str, Any], str]] = []
        self._anchors: dict[str, str] = {}

    def run(self) -> dict[str, Any]:
        copy = self._object(self._root, "#")
        checked, base = set(map(id, self._nodes)), str(self._root.get("$id", "")).rstrip("#")
        for node, where in self._references:
            given = str(node["$ref"])
            local = given.removeprefix(base) or "#"
            node["$ref"] = self._anchors.get(local, local)
            target = follow(node["$ref"], copy)
            if id(target) not in checked and not isinstance(target, bool):
                raise self._refusal(where, f'"$ref" is {given!r:.80}, no schema in this document')
        pointed_into = any("/oneOf/" in unquote(node["$ref"]) for node, _ in self._references)
        for node in (node for node in self._nodes if "oneOf" in node):
            if not pointed_into and "anyOf" not in node and is_tagged(node["oneOf"], copy):
                node["anyOf"] = node.pop("oneOf")
            for index, branch in enumerate(node.get("oneOf", ())):
                # Behind another keyword a reference is looked into, and seen not to overlap.
                if isinstance(branch, dict) and [*branch] == ["$ref"]:
                    node["oneOf"][index] = {"type": _TYPES, "allOf": [branch]}
        if (size := unfolded_size(copy)) is None:
            raise self._refusal("#", f"its references could lead more than {MAX_CHAIN} levels deep")
        self._tally.add("parts with references and counted items written out", size)
        if any(map(_combines, self._nodes)):
            keys = {k for n in self._nodes for of in _KEYED for k in n.get(of, ())}
            if len(keys) > MAX_PROPERTIES:
                raise self._refusal("#", f"it may merge more than {MAX_PROPERTIES:,} keys")
        else:
            # Small models ramble on with keys of their own. Leaving those out is always valid.
            for node in filter(_lists_its_keys, self._nodes):
                node.setdefault("additionalProperties", False)
        return copy

    def _schema(self, given: object, where: str) -> Schema:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise self._refusal(where, f"{given!r:.80} is not a schema")
        if given == {"not": {}}:  # How zod writes a value that is left out.
            return False
        return self._object(given, where)

    def _object(self, given: dict[str, Any], where: str) -> dict[str, Any]:
        if len(where) > _MAX_PATH:
            raise self._refusal(where, f"its path has more than {_MAX_PATH:,} characters")
        node: dict[str, Any] = {}
        self._nodes.append(node)
        self._tally.add("subschemas")
        given, renamed = width_as_bounds(given), {}
        if isinstance(given.get("items"), list) and "prefixItems" not in given:
            renamed = {"items": "prefixItems", "additionalItems": "items"}
        for key, value in given.items():
            is_note = key in _ANNOTATIONS or (key.startswith("x-") and key != "x-guidance")
            if key == "$anchor":
                self._anchors[f"#{value}"] = where
            elif not (is_note or (key, value) in _WITHOUT_EFFECT or (where, key) == ("#", "$id")):
                key = renamed.get(key, key)
                node[key] = self._keyword(key, value, where)
        self._tally.add("bounds on numbers", len(node.keys() & _BOUNDS))
        node |= inclusive(node)
        if "$ref" in node:
            self._references.append((node, where))
        if node.get("minProperties", 0) > len(set(node.get("required", ()))) + 1:
            raise self._refusal(where, '"minProperties" could be met by repeating a key')
        return node

    def _keyword(self, key: str, value: Any, where: str) -> Any:
        if key in ("const", "enum", "properties", "required") and _has_delete(key, value):
            raise self._refusal(where, f'"{key}" has the control character U+007F')
        if key in SINGLES:
            return self._schema(value, f"{where}/{key}")
        if key in LISTS and isinstance(value, list):
            return [self._schema(item, f"{where}/{key}/{i}") for i, item in enumerate(value)]
        if key == "patternProperties" and isinstance(value, dict):
            for pattern in value:
                self._keyword("pattern", pattern, where)
        if key in MAPS and isinstance(value, dict) and len(value) <= MAX_PROPERTIES:
            return {k: self._schema(v, f"{where}/{key}/{_step(k)}") for k, v in value.items()}
        if wanted := _unmet(key, value):
            raise self._refusal(where, f'"{key}" must be {wanted}, not {value!r:.80}')
        if key not in _PLAIN:
            raise self._refusal(where, f"the keyword {json.dumps(key):.80} is not supported")
        if key == "pattern":
            self._tally.add_pattern(value)
        return int(value) if key in _COUNTS else value

    def _refusal(self, where: str, cause: str) -> InputError:
        place = "" if where == "#" else f" at {where:.200}"
        return InputError(f"{self._name} cannot be enforced{place}: {cause}.")


def _unmet(key: str, value: Any) -> str | None:
    """What the value of a keyword should be, if it is not."""
    if key in LISTS or (key == "enum" and not isinstance(value, list)):
        return "a list"
    if key in MAPS:
        return f"an object with at most {MAX_PROPERTIES:,} keys"
    if key == "required":
        listed = isinstance(value, list) and all(isinstance(name, str) for name in value)
        fits = listed and len(value) <= MAX_PROPERTIES
        return None if fits else f"a list of at most {MAX_PROPERTIES:,} names"
    if key == "type":
        named = value if isinstance(value, list) else [value]
        known = [*_TYPES, "integer"]
        return None if all(name in known for name in named) else f"among {', '.join(known)}"
    if key == "pattern" and not is_pattern(value):
        return f"a regular expression of at most {MAX_PATTERN:,} characters"
    if key == "format" and value not in _FORMATS:
        return f"one of {', '.join(_FORMATS)}"
    if key in _COUNTS:
        most = MAX_ITEMS if key.endswith(("Items", "Properties")) else 1 << 31
        fits = type(value) in (int, float) and value == int(value) and 0 <= value <= most
        return None if fits else f"an integer from 0 to {most:,}"
    if key in _BOUNDS and not isinstance(value, int | float):
        return "a number"
    if key == "multipleOf" and value <= 0:
        return "above 0"
    if (key in _BOUNDS or key in ("enum", "const")) and not _exact(value):
        return f"within ±2^53, with at most {MAX_PROPERTIES:,} keys in an object"
    return None


def is_pattern(value: object) -> bool:
    """llguidance would drop a backslash at the end, where it should refuse it."""
    if not isinstance(value, str) or len(value) > MAX_PATTERN:
        return False
    return (len(value) - len(value.rstrip("\\"))) % 2 == 0


def _has_delete(key: str, value: Any) -> bool:
    """llguidance leaves that character out of a fixed string."""
    return "\x7f" in dumps([*value] if key == "properties" and isinstance(value, dict) else value)


def _exact(value: Any) -> bool:
    if isinstance(value, dict):
        return len(value) <= MAX_PROPERTIES and all(map(_exact, value.values()))
    if isinstance(value, list):
        return all(map(_exact, value))
    return not isinstance(value, int | float) or abs(value) <= MAX_NUMBER


def _step(key: str) -> str:
    return key.replace("~", "~0").replace("/", "~1")


def _combines(node: dict[str, Any]) -> bool:
    """Whether one value has to satisfy several schemas, each of which may name other keys."""
    keys = node.keys() - DEFINITIONS - {"type"}
    return bool(keys & {"allOf", "oneOf"} or (keys & _BRANCHING and len(keys) > 1))


def _lists_its_keys(node: dict[str, Any]) -> bool:
    listed = node.get("properties", {})
    others = node.keys() & {"patternProperties", "minProperties"}
    return bool(listed) and not others and all(key in listed for key in node.get("required", ()))
