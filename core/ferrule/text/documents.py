"""Takes in the JSON that a caller gives, as text or as Python values, within fixed limits."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from ferrule.errors import InputError
from ferrule.text.tokenizer import check_text

MAX_SIZE = 1 << 20
MAX_DEPTH = 64
_INDEX = re.compile("0|[1-9][0-9]{0,8}")


def source_text(text: Any, name: str, limit: int) -> str:
    """`text` without the byte-order mark that an editor may have saved."""
    check_text(text, name)
    if len(text) > limit:
        raise InputError(f"{name} has {len(text):,} characters, and the limit is {limit:,}.")
    return str(text).removeprefix("\ufeff")


def json_object(value: object, name: str, limit: int = MAX_SIZE) -> dict[str, Any]:
    """A plain copy of a mapping, or what a JSON text holds."""
    if isinstance(value, str):
        text = source_text(value, name, limit)
        try:
            value = json.loads(text)
        except RecursionError:
            raise _too_deep(name) from None
        except ValueError as error:
            raise InputError(f"{name} is not valid JSON: {error}.") from None
    if not isinstance(value, Mapping):
        hint = " Give its model_json_schema()." * hasattr(value, "model_json_schema")
        raise InputError(
            f"{name} must be a dict or the text of a JSON object, not {value!r:.80}.{hint}"
        )
    copy: dict[str, Any] = json_copy(value, name, limit)
    return copy


def json_copy(value: object, name: str, limit: int = MAX_SIZE) -> Any:
    """Size is counted on the way, so parts that are shared many times over cannot stall it."""
    left = limit

    def copy(item: object, depth: int) -> Any:
        nonlocal left
        left -= len(item) + 2 if isinstance(item, str) else 2
        if left < 0:
            raise InputError(f"{name} is larger than the limit of {limit:,} characters.")
        if depth > MAX_DEPTH:
            raise _too_deep(name)
        if isinstance(item, Mapping) and all(isinstance(key, str) for key in item):
            return {copy(key, depth): copy(child, depth + 1) for key, child in item.items()}
        if isinstance(item, list | tuple):
            return [copy(child, depth + 1) for child in item]
        if isinstance(item, str):
            check_text(item, f"A string in {name}")
        elif isinstance(item, int) and item.bit_length() > 1024:
            raise InputError(f"{name} has a number that is too large for JSON.")
        elif not (item is None or (isinstance(item, int | float) and abs(item) < math.inf)):
            raise InputError(f"{name} has {item!r:.80}, which JSON cannot hold.")
        return item

    return copy(value, 1)


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def follow(reference: str, root: Any) -> Any:
    """What a `$ref` such as "#/$defs/name" points at, or None."""
    head, *path = unquote(reference).split("/")
    node = root if head == "#" else None
    for step in path:
        if isinstance(node, dict):
            node = node.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(node, list) and _INDEX.fullmatch(step) and int(step) < len(node):
            node = node[int(step)]
        else:
            return None
    return node


def _too_deep(name: str) -> InputError:
    return InputError(f"{name} is nested more than {MAX_DEPTH} levels deep.")
