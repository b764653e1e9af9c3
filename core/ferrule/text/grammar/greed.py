"""Finds the repetitions of a grammar that a greedy lexer can match without changing its meaning.

llguidance's lexer goes on with a terminal for as long as it can, and never backs up. That loses
a text only where one character could both continue a terminal and start another. To find such
places, the grammar is walked as a finite automaton in which a rule returns to all of its callers,
so that it can do all that the grammar can.
"""

from collections import defaultdict

from ferrule.text.grammar.gbnf import Group, Letters, Node, Repeat

_WORK = 300_000
"""Steps of the search, after which all is left to the parser. That is slow, but right."""
_WIDE = 128
"""Stands for all beyond ASCII: the lexer commits on a character's first byte."""


class _GiveUp(Exception):
    pass


def safe_runs(rules: dict[str, Group], runs: set[Repeat]) -> set[Repeat]:
    work = _WORK
    try:
        while True:
            automaton = _Automaton(rules, runs, work)
            if not (greedy := automaton.greedy_runs()):
                return runs
            runs, work = runs - greedy, automaton.work
    except _GiveUp:
        return set()


class _Automaton:
    def __init__(self, rules: dict[str, Group], runs: set[Repeat], work: int) -> None:
        self.work = work
        self._rules, self._runs = rules, runs
        self._free: list[list[int]] = []
        """The states that each state reaches without reading."""
        self._reads: dict[int, tuple[list[int], int]] = {}
        """The characters that a state reads, and where that leads."""
        self._owner: dict[int, Repeat] = {}
        """The run that a state lies in."""
        self._exits: set[int] = set()
        self._ends = {name: (self._state(), self._state()) for name in rules}
        for name, (start, end) in self._ends.items():
            self._free[self._add(rules[name], start, None)].append(end)

    def greedy_runs(self) -> set[Repeat]:
        greedy: set[Repeat] = set()
        pending = [frozenset([self._ends["root"][0]])]
        seen = set(pending)
        while pending:
            within, anew = defaultdict[int, set[int]](set), defaultdict[int, set[int]](set)
            for state, continues in self._reachable(pending.pop()):
                codes, target = self._reads[state]
                self._spend(1 + len(codes) // 8)
                for code in codes:
                    (within if continues else anew)[code].add(target)
            for code in within.keys() & anew.keys():
                greedy.update(self._owner[state] for state in within[code])
            following = {frozenset(within[code] | anew[code]) for code in {*within, *anew}}
            pending += following - seen
            seen |= following
        return greedy

    def _reachable(self, states: frozenset[int]) -> list[tuple[int, bool]]:
        """The states that can read next, and whether that would continue a terminal."""
        found = [(state, state in self._owner) for state in states]
        seen = set(found)
        for state, continues in found:
            self._spend(1 + len(self._free[state]))
            steps = {(to, continues and to not in self._exits) for to in self._free[state]} - seen
            seen |= steps
            found += steps
        return [step for step in found if step[0] in self._reads]

    def _add(self, node: Node, before: int, run: Repeat | None) -> int:
        """Adds `node` behind the state `before`, and gives the state after it."""
        start, end = self._state(), self._state()
        self._free[before].append(start)
        if isinstance(node, Letters):
            spans = (range(min(low, _WIDE), min(high, _WIDE) + 1) for low, high in node.ranges)
            self._reads[start] = ([code for span in spans for code in span], end)
            self._spend(len(self._reads[start][0]) // 8)
            if run:
                self._owner[end] = run
        elif isinstance(node, Group):
            for option in node.options:
                state = start
                for item in option:
                    state = self._add(item, state, run)
                self._free[state].append(end)
        elif isinstance(node, Repeat):
            if not run and node in self._runs:
                run = node
                self._exits.add(end)
            last = self._add(node.item, start, run)
            self._free[last] += [end] if node.most == 1 else [end, start]
            self._free[start] += [] if node.least else [end]
        elif run:
            self._free[self._add(self._rules[node], start, run)].append(end)
        else:
            entry, leave = self._ends[node]
            self._free[start].append(entry)
            self._free[leave].append(end)
        return end

    def _state(self) -> int:
        self._spend(1)
        self._free.append([])
        return len(self._free) - 1

    def _spend(self, steps: int) -> None:
        self.work -= steps
        if self.work < 0:
            raise _GiveUp
