"""Tells a tagged union, whose `oneOf` means no more than `anyOf`. pydantic writes these."""

from collections.abc import Sequence
from typing import Any

from ferrule.text.documents import follow


def is_tagged(branches: Sequence[Any], root: dict[str, Any]) -> bool:
    """Whether all are objects that require one key, and allow it no string in common."""
    tags = [_tags(branch, root) for branch in branches]
    for key in tags[0] if tags else ():
        if all(key in own for own in tags):
            values = [value for own in tags for value in own[key]]
            if len(values) == len(set(values)):
                return True
    return False


def _tags(branch: Any, root: dict[str, Any]) -> dict[str, list[str]]:
    if isinstance(branch, dict) and "$ref" in branch:
        branch = follow(branch["$ref"], root)
    if not isinstance(branch, dict) or branch.get("type") != "object":
        return {}
    found = {}
    for key in branch.get("required", ()):
        if isinstance(field := branch.get("properties", {}).get(key), dict):
            values = [field["const"]] if "const" in field else field.get("enum", ())
            if values and all(isinstance(value, str) for value in values):
                found[key] = values
    return found
