"""Ends reasoning that has used up its tokens."""

from collections import deque
from collections.abc import Sequence

_CHARACTER = 3
"""The most tokens that it takes to finish a character."""


class Budget:
    def __init__(self, tokens: int, closing: Sequence[int], again: Sequence[int]) -> None:
        """`closing` ends the reasoning, and `again` any that the model opens after that."""
        self.forced: deque[int] = deque()
        """The tokens that must come next."""
        self._left, self._closing, self._again = tokens, closing, again

    def spend(self) -> None:
        self._left -= 1

    def check(self, mid_character: bool) -> None:
        """To be called wherever the next token would be reasoning."""
        if self._left <= (-_CHARACTER if mid_character else 0):
            self.forced.extend(self._closing)
            self._closing = self._again
