"""Reads GBNF, the grammar notation of llama.cpp.

llguidance has a converter, but its grammars match other texts: `.` leaves out line breaks, and
rules become terminals that take as much as they can, so `[a-z]+ "s"` never ends.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ferrule.errors import InputError

MAX_RULES = 2_000
MAX_ITEMS = 40_000
"""In all of a grammar, where each letter of a string or range of a class is one."""
MAX_OPTIONAL = 500
"""Items that may be left out. A run of them costs llguidance the square of its length."""
MAX_RANGES = 2_000
MAX_SEQUENCE = 1_000
MAX_DEPTH = 64
MAX_COUNT = 10_000
LAST_CHARACTER = 0x10FFFF


@dataclass(frozen=True, eq=False)
class Letters:
    """One character, from any of some inclusive ranges."""

    ranges: tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class Group:
    """Alternatives, each of which is a sequence."""

    options: tuple[tuple[Node, ...], ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    item: Node
    least: int
    most: int | None


Node = Letters | Group | Repeat | str
"""A string names a rule."""

_SPACE = re.compile(r"(?:\s|#[^\r\n]*)*+")
_NAME = re.compile(r"[\w-]++")
_HEAD = re.compile(r"([\w-]++)[ \t]*::=")
_COUNT = re.compile(r"[*+?]|\{\s*([0-9]{1,9})\s*(?:(,)\s*([0-9]{1,9})?\s*)?\}")
_LETTER = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[nrt]|\W)|[^\\]")
_RANGE = re.compile(r"-(?!\])")
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


def read_gbnf(text: str) -> dict[str, Group]:
    return _Reader(text.replace("\r\n", "\n")).rules()


def walk(node: Node) -> Iterator[Node]:
    pending = [node]
    while pending:
        yield (node := pending.pop())
        pending += children(node)


def children(node: Node) -> list[Node]:
    if isinstance(node, Group):
        return [item for option in node.options for item in option]
    return [node.item] if isinstance(node, Repeat) else []


def _optional(node: Node) -> bool:
    if isinstance(node, Repeat):
        return not node.least
    return isinstance(node, Group) and () in node.options


class _Reader:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._items = 0
        self._used: dict[str, int] = {}

    def rules(self) -> dict[str, Group]:
        rules: dict[str, Group] = {}
        while self._match(_SPACE) and self._at < len(self._text):
            if not (head := self._match(_HEAD)):
                raise self._error("expected a rule such as `name ::= ...`")
            if head[1] in rules:
                raise self._error(f"the rule {head[1]!r:.80} is defined twice")
            if len(rules) == MAX_RULES:
                raise self._error(f"there are more than {MAX_RULES:,} rules")
            rules[head[1]] = self._group(1)
        for name, self._at in self._used.items():  # noqa: B020
            if name not in rules:
                raise self._error(f"the rule {name!r:.80} is not defined")
        if "root" not in rules:
            raise InputError("grammar has no rule named `root`, which is where it starts.")
        if sum(_optional(node) for body in rules.values() for node in walk(body)) > MAX_OPTIONAL:
            raise InputError(f"grammar has more than {MAX_OPTIONAL:,} optional items.")
        return rules

    def _group(self, depth: int) -> Group:
        options = [self._sequence(depth)]
        while self._accept("|"):
            options.append(self._sequence(depth))
        return Group(tuple(options))

    def _sequence(self, depth: int) -> tuple[Node, ...]:
        items: list[Node] = []
        while self._match(_SPACE) and not _HEAD.match(self._text, self._at):
            if self._text[self._at : self._at + 1] in ("", "|", ")"):
                break
            item, levels = self._item(depth), depth
            while self._match(_SPACE) and (count := self._match(_COUNT)):
                levels = self._deeper(levels)
                item = self._repeat(item, count)
            items.append(item)
            if len(items) > MAX_SEQUENCE:
                raise self._error(f"a sequence has more than {MAX_SEQUENCE:,} items")
        return tuple(items)

    def _item(self, depth: int) -> Node:
        self._count()
        if self._accept("("):
            group = self._group(self._deeper(depth))
            if not self._accept(")"):
                raise self._error("expected `)`")
            return group
        if self._accept('"'):
            codes = []
            while not self._accept('"'):
                codes.append(self._letter())
                self._count()
            return Group((tuple(Letters(((code, code),)) for code in codes),))
        if self._accept("["):
            return self._class()
        if self._accept("."):
            return Letters(((0, LAST_CHARACTER),))
        if name := self._match(_NAME):
            self._used.setdefault(name[0], name.start())
            return name[0]
        if self._text.startswith(("<", "!<"), self._at):
            raise self._error('rules that match tokens are not supported; quote the text, as "<a>"')
        raise self._error("expected a string, a class, a group or a rule's name")

    def _class(self) -> Letters:
        negated, ranges = self._accept("^"), []
        while not self._accept("]"):
            low = self._letter()
            high = self._letter() if self._match(_RANGE) else low
            if high < low:
                raise self._error("a range runs backwards")
            ranges.append((low, high))
            self._count()
            if len(ranges) > MAX_RANGES:
                raise self._error(f"a class has more than {MAX_RANGES:,} ranges")
        if negated:
            listed, ranges, start = sorted(ranges), [], 0
            for low, high in [*listed, (LAST_CHARACTER + 1, 0)]:
                ranges += [(start, low - 1)] if start < low else []
                start = max(start, high + 1)
        if not ranges:
            raise self._error("a class matches no character")
        return Letters(tuple(ranges))

    def _letter(self) -> int:
        if not (found := self._match(_LETTER)):
            ended = self._at == len(self._text)
            raise self._error("a string or class is not closed" if ended else "unknown escape")
        escape = found[1] or found[0]
        if len(escape) == 1:
            return ord(_ESCAPES.get(found[1], escape))
        code = int(escape[1:], 16)
        if code > LAST_CHARACTER or 0xD800 <= code < 0xE000:
            raise self._error(f"{found[0]} is not a character")
        return code

    def _repeat(self, item: Node, count: re.Match[str]) -> Repeat:
        if count[0] in _COUNTS:
            return Repeat(item, *_COUNTS[count[0]])
        least = int(count[1])
        most = int(count[3]) if count[3] else None if count[2] else least
        if not least <= (least if most is None else most) <= MAX_COUNT:
            raise self._error(f"a count must run upwards, to at most {MAX_COUNT:,}")
        return Repeat(item, least, most)

    def _count(self) -> None:
        self._items += 1
        if self._items > MAX_ITEMS:
            raise self._error(f"there are more than {MAX_ITEMS:,} items and letters")

    def _deeper(self, depth: int) -> int:
        if depth >= MAX_DEPTH:
            raise self._error(f"it is nested more than {MAX_DEPTH} levels deep")
        return depth + 1

    def _accept(self, text: str) -> bool:
        found = self._text.startswith(text, self._at)
        self._at += found
        return found

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _error(self, problem: str) -> InputError:
        line = self._text.count("\n", 0, self._at) + 1
        near = self._text[self._at : self._at + 20].partition("\n")[0]
        return InputError(f"grammar is not valid GBNF at line {line}, before {near!r}: {problem}.")
