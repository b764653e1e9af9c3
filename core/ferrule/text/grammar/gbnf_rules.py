"""Writes a GBNF grammar as Lark that matches the same texts.

A terminal is far cheaper than a rule, but takes as much as it can. So a small grammar without
recursion becomes one terminal, and in any other only the repetitions that cannot take too much do.
"""

from collections.abc import Iterator

from ferrule.errors import InputError
from ferrule.text.grammar.extents import extent, terminal_rules
from ferrule.text.grammar.gbnf import Group, Letters, Node, Repeat, children, walk
from ferrule.text.grammar.greed import safe_runs
from ferrule.text.grammar.lark import Lark, literal

_MAX_DESCENT = 500


def gbnf_lark(rules: dict[str, Group]) -> tuple[str, bool]:
    """With it comes whether it has rules, which are parsed by the character."""
    terminals = terminal_rules(rules)
    writer = _Writer(rules)
    if "root" in terminals:
        return writer.text(writer.terminal("root")), False
    _check_descent(rules)
    repeats = (node for body in rules.values() for node in walk(body) if isinstance(node, Repeat))
    runs = {run for run in repeats if run.most != 1 and extent(run, terminals).fits}
    writer.runs = safe_runs(rules, runs)
    return writer.text(writer.rule("root")), True


def _check_descent(rules: dict[str, Group]) -> None:
    """llguidance recurses into each rule where it is first used, and could overflow the stack."""
    pending: list[tuple[Node, int]] = [("root", 0)]
    seen = set()
    while pending:
        node, depth = pending.pop()
        if depth > _MAX_DESCENT:
            raise InputError(f"grammar has rules that lead more than {_MAX_DESCENT} levels deep.")
        if node not in seen:
            seen.add(node)
            below = [rules[node]] if isinstance(node, str) else children(node)
            pending += [(child, depth + 1) for child in reversed(below)]


class _Writer:
    def __init__(self, rules: dict[str, Group]) -> None:
        self.runs: set[Repeat] = set()
        self._rules, self._lark = rules, Lark()
        self._numbers = {name: number for number, name in enumerate(rules)}
        self._terminals: dict[str, str] = {}

    def text(self, start: str) -> str:
        named = [] if self._terminals.get("root") else list(self._rules.items())
        lines = [f"{self.rule(name)}: {self.rule(body)}" for name, body in named]
        return "\n".join([self._lark.text(start), *lines])

    def rule(self, node: Node) -> str:
        if isinstance(node, str):
            return f"named{self._numbers[node]}"
        if isinstance(node, Letters) or node in self.runs:
            return self.terminal(node)
        if isinstance(node, Repeat):
            return self._lark.rule(_repeated(self.rule(node.item), node))
        return self._lark.rule(_either([map(self.rule, option) for option in node.options]))

    def terminal(self, node: Node) -> str:
        if isinstance(node, str):
            if node not in self._terminals:
                self._terminals[node] = self.terminal(self._rules[node])
            return self._terminals[node]
        if isinstance(node, Letters):
            return self._lark.terminal(f"/[{''.join(map(_range, node.ranges))}]/")
        if isinstance(node, Repeat):
            return self._lark.terminal(_repeated(self.terminal(node.item), node))
        if len(node.options) == 1 and None not in (letters := list(map(_letter, node.options[0]))):
            return self._lark.terminal(literal("".join(map(str, letters))))
        return self._lark.terminal(_either([map(self.terminal, option) for option in node.options]))


def _letter(node: Node) -> str | None:
    """The one character that a node matches, if it is so."""
    if isinstance(node, Letters) and node.ranges == ((code := node.ranges[0][0], code),):
        return chr(code)
    return None


def _either(options: list[Iterator[str]]) -> str:
    return " | ".join(" ".join(option) or '""' for option in options)


def _repeated(item: str, repeat: Repeat) -> str:
    if repeat.most == 0:
        return '""'
    return f"{item}{{{repeat.least},{repeat.most or ''}}}"


def _range(ends: tuple[int, int]) -> str:
    """A negated class can end on a surrogate, which is no character."""
    low, high = ends
    low, high = 0xE000 if low == 0xD800 else low, 0xD7FF if high == 0xDFFF else high
    return f"\\x{{{low:X}}}-\\x{{{high:X}}}" if low <= high else ""
