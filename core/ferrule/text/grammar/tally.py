"""Counts what is slow to compile in one grammar, which may be made of many schemas and patterns.

llguidance has limits of its own, but checks them only after such work, and cannot be interrupted.
"""

import re
from collections import Counter

from ferrule.errors import InputError
from ferrule.text.grammar.gbnf import MAX_OPTIONAL

LIMITS = {
    "subschemas": 10_000,
    "parts with references and counted items written out": 100_000,
    "bounds on numbers": 1_000,
    "characters in patterns": 32_768,
    "items in patterns, with least counts written out": 100_000,
    "optional items in patterns": MAX_OPTIONAL,
    "Unicode classes in patterns": 64,
    "characters of schemas, as copied for each argument": 1 << 20,
}

_PART = re.compile(r"\\.|\(\?|[?*]|\{\s*+0*+\s*+[,}]|\|\)|\(\|", re.DOTALL)
_ITEM = re.compile(
    r"\\[pPxuU]\{[^{}]*\}|\\.|\[(?:\\.|[^][\\])+\]|\{\s*([0-9]{1,10})[\s,0-9]*\}|.", re.S
)
_FOLDS = re.compile(r"\(\?[a-zA-Z]*i")
_WIDE_RANGE = re.compile(r"-(?:[^\0-\xff]|\\[uU]|\\x\{)|\\[DSW]|\[:?\^")


class Tally:
    def __init__(self, name: str) -> None:
        self._name, self._counts = name, Counter[str]()
        self._patterns: set[str] = set()

    def add(self, what: str, count: int = 1) -> None:
        self._counts[what] += count
        if self._counts[what] > LIMITS[what]:
            raise InputError(
                f"{self._name} cannot be enforced: there are more than {LIMITS[what]:,} {what}."
            )

    def add_pattern(self, pattern: str) -> None:
        if pattern in self._patterns:
            return
        self._patterns.add(pattern)
        parts = _PART.findall(pattern)
        optional = [part for part in parts if part[0] != "\\" and part != "(?"]
        # To ignore case, each character of a range is looked up.
        folded = _WIDE_RANGE.findall(pattern) if _FOLDS.search(pattern) else []
        self.add("characters in patterns", len(pattern))
        self.add("items in patterns, with least counts written out", _written_out(pattern))
        self.add("optional items in patterns", len(optional))
        self.add("Unicode classes in patterns", sum(map(parts.count, (r"\p", r"\P"))) + len(folded))


def _written_out(pattern: str) -> int:
    """At least the length of the longest text that a pattern forces, which llguidance reads."""
    groups, last = [0], 0
    for item in _ITEM.finditer(pattern):
        if item[0] == "(":
            groups.append(0)
            last = 0
        elif item[1]:
            repeated = min(last * max(int(item[1]), 1), 1 << 32)
            groups[-1] += repeated - last
            last = repeated
        elif item[0] not in "?*+":
            last = groups.pop() if item[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
    return sum(groups)
