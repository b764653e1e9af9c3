"""Server-sent events."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ferrule.server import log
from ferrule.server.refusals import Refusal, is_anthropic

Event = Mapping[str, Any] | str


def encoded(events: Iterable[Event], path: str) -> str:
    """JSON escapes every line break, so no text can end an event."""
    lines, named = [], is_anthropic(path) or path.endswith("/responses")
    for event in events:
        if named and not isinstance(event, str):
            lines.append(f"event: {event['type']}\n")
        lines.append(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n")
    return "".join(lines)


def failure(refusal: Refusal, path: str) -> str:
    """The event that ends a stream which cannot go on."""
    log.failed(refusal.message)
    return encoded([{"type": "error"} | refusal.body(path)], path)
