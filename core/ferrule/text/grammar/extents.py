"""Finds the parts of a GBNF grammar that are small enough to be terminals.

A terminal has its rules written out, so a few rules that each use the next one twice would fill
the memory. What is too large stays a rule, which is shared.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

from ferrule.text.grammar.gbnf import MAX_ITEMS, MAX_OPTIONAL, Group, Letters, Node, Repeat, walk

_MAX_HEIGHT = 100
"""Both compilers recurse that far."""


@dataclass(frozen=True)
class Extent:
    """Of a node with its rules and least counts written out, by its longest alternative."""

    height: int
    letters: int = 0
    optional: int = 0

    @property
    def fits(self) -> bool:
        short = self.letters <= MAX_ITEMS and self.optional <= MAX_OPTIONAL
        return short and self.height <= _MAX_HEIGHT


def extent(node: Node, terminals: dict[str, Extent]) -> Extent:
    if isinstance(node, Letters):
        return Extent(1, 1)
    if isinstance(node, Group):
        options = [[extent(item, terminals) for item in option] for option in node.options]
        return Extent(
            1 + max((item.height for option in options for item in option), default=0),
            max(sum(item.letters for item in option) for option in options),
            max(sum(item.optional for item in option) for option in options) + (() in node.options),
        )
    if isinstance(node, Repeat):
        inner = extent(node.item, terminals)
        letters = inner.letters * max(node.least, 1)
        return Extent(1 + inner.height, letters, inner.optional + (not node.least))
    inner = terminals.get(node, Extent(_MAX_HEIGHT))
    return Extent(1 + inner.height, inner.letters, inner.optional)


def terminal_rules(rules: dict[str, Group]) -> dict[str, Extent]:
    """The rules that can be terminals: they fit, and no recursion leads from them."""
    users, waiting = defaultdict(list), Counter[str]()
    for name, body in rules.items():
        for used in {node for node in walk(body) if isinstance(node, str)}:
            users[used].append(name)
            waiting[name] += 1
    terminals: dict[str, Extent] = {}
    ready = [name for name in rules if not waiting[name]]
    for name in ready:
        if (measured := extent(rules[name], terminals)).fits:
            terminals[name] = measured
            waiting.subtract(users[name])
            ready += [user for user in users[name] if not waiting[user]]
    return terminals
