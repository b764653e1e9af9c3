"""Writes a grammar in llguidance's dialect of Lark."""

import json


class Lark:
    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}

    def rule(self, body: str) -> str:
        return self._names.setdefault(("r", body), f"r{len(self._names)}")

    def terminal(self, body: str) -> str:
        """The lexer matches a terminal, which is fast, but takes as much as it can."""
        return self._names.setdefault(("T", body), f"T{len(self._names)}")

    def text(self, start: str) -> str:
        lines = [f"{name}: {body}" for (_, body), name in self._names.items()]
        return "\n".join([f"start: {start}", *lines])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def up_to(end: str, least: int = 0, most: int | None = None) -> str:
    """A terminal's body: some characters that do not contain `end`, and then `end`."""
    some = f"/(?s:.{{{least},{'' if most is None else most}}})/"
    return f"({some} & ~(/(?s:.*)/ {literal(end.strip())} /(?s:.*)/)) {literal(end)}"
