"""Measures what a schema grows to while llguidance compiles it.

Its compiler recurses through references and copies their targets, with no limit on either. A
small schema could overflow the stack, which ends the process, or take hours.
"""

from collections.abc import Iterator
from typing import Any

from ferrule.text.documents import follow

MAX_CHAIN = 300
"""A level takes about 5 KB of stack, and a thread may have only 2 MB."""

DEFINITIONS = {"$defs", "definitions"}
MAPS = {"properties", "patternProperties", *DEFINITIONS}
LISTS = {"anyOf", "oneOf", "allOf", "prefixItems"}
SINGLES = {"items", "additionalProperties"}

Node = dict[str, Any]


def unfolded_size(root: Node) -> int | None:
    """Its parts, or None if its references could lead too deep. They are known to be sound."""
    targets: dict[str, Node] = {"#": root}
    pending, chain = [root], 0
    for schema in pending:
        found = [(node["$ref"], depth) for node, depth in _within(schema, 1) if "$ref" in node]
        # However they are visited, each schema is on the stack at most once.
        chain += max((depth for _, depth in found), default=0)
        if chain > MAX_CHAIN:
            return None
        for reference, _ in found:
            if reference not in targets:
                target = follow(reference, root)
                targets[reference] = target if isinstance(target, dict) else {}
                pending.append(targets[reference])
    return _unfolded(targets)


def _unfolded(targets: dict[str, Node]) -> int:
    own = dict.fromkeys(targets, 0)
    copies: dict[str, list[str]] = {reference: [] for reference in targets}
    for reference, schema in targets.items():
        for node, _ in _within(schema, 1):
            own[reference] += 1 + max(node.get("minItems", 0), node.get("maxItems", 0))
            own[reference] += len(node.get("enum", ()))
            # A reference is shared, unless it has to be merged with something.
            merged = [node] * (len(node.keys() - DEFINITIONS) > 1) + node.get("allOf", [])
            copies[reference] += [n["$ref"] for n in merged if isinstance(n, dict) and "$ref" in n]
    sizes: dict[str, int] = {}

    def size(reference: str) -> int:
        if reference not in sizes:
            sizes[reference] = 0  # llguidance refuses a schema that is merged with itself.
            sizes[reference] = own[reference] + sum(map(size, copies[reference]))
        return sizes[reference]

    return sum(map(size, targets))


def _within(node: object, depth: int) -> Iterator[tuple[Node, int]]:
    if isinstance(node, dict):
        yield node, depth
        for key in node.keys() & (MAPS | LISTS | SINGLES) - DEFINITIONS:
            value = node[key]
            for child in value.values() if key in MAPS else value if key in LISTS else [value]:
                yield from _within(child, depth + 1)
