"""All that touches llguidance, which is imported when the first grammar is compiled."""

from __future__ import annotations

import re
import threading
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ferrule.errors import InputError
from ferrule.text.spelling import Spelling

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Mask = NDArray[np.bool_]

_STEP_ITEMS = 200_000
"""llguidance reads ahead through text that is forced, and this ends one that has no end."""
_CHARACTER_ITEMS = 5_000_000
"""A grammar that is parsed by the character takes some for each prefix of each token."""
_SPELLED = 1_024
"""At each step llguidance has all of the forced text spelled, but uses only the first token."""


@dataclass(frozen=True)
class Matcher:
    """A place in a grammar."""

    name: str
    """The option that the grammar came from."""
    _state: LLMatcher
    _size: int

    def copy(self) -> Matcher:
        return Matcher(self.name, self._state.deep_copy(), self._size)

    def allowed(self) -> Mask:
        """For each token of the tokenizer that the model scores. It has no end tokens."""
        bits = np.frombuffer(self._state.compute_bitmask(), np.uint8)
        if (error := self._state.get_error()) and not error.startswith("NoExtension"):
            raise _refusal(self.name, error)
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def consume(self, tokens: list[int]) -> bool:
        """Moves past `tokens` if the grammar allows them. If not, the matcher is spent."""
        if any(token >= self._size for token in tokens):
            return False
        # One that has outgrown a limit is kept, so that `allowed` can give the cause.
        return self._state.consume_tokens(tokens) or "too many" in self._state.get_error().lower()

    @property
    def complete(self) -> bool:
        return self._state.is_accepting()


class Compiler:
    """One for a model. Threads may share it."""

    def __init__(self, spelling: Spelling) -> None:
        self._spelling = spelling
        self._lock = threading.Lock()
        self._built: LLTokenizer | None = None

    def compile(self, lark: str, name: str, by_character: bool = False) -> Matcher:
        from llguidance import LLMatcher, LLParserLimits

        items = _STEP_ITEMS
        if by_character:  # It needs so many that reading ahead would take seconds.
            items, lark = _CHARACTER_ITEMS, f'%llguidance {{"no_forcing": true}}\n{lark}'
        limits = LLParserLimits(max_items_in_row=20_000, step_max_items=items, verbose_errors=False)
        grammar = LLMatcher.grammar_from_lark(lark)
        state = LLMatcher(self._tokenizer(), grammar, log_level=0, limits=limits)
        for problem in [state.get_error()] if state.is_error() else state.get_grammar_warnings():
            raise _refusal(name, problem)
        matcher = Matcher(name, state, len(self._spelling.pieces))
        trial = matcher.copy()
        if not trial.allowed().any() and not trial.complete:
            raise _refusal(name, "no text matches it")
        return matcher

    def _tokenizer(self) -> LLTokenizer:
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._built is None:
                pieces = self._spelling.pieces
                # It gets an end token of its own: a model may have several, or none.
                vocabulary = _Vocabulary(
                    spell=self._spelling.spell,
                    tokens=[*pieces, b"<end>"],
                    eos_token_id=len(pieces),
                    bos_token_id=None,
                    special_token_ids=[len(pieces)],
                )
                self._built = LLTokenizer(TokenizerWrapper(vocabulary))
            return self._built


class _Vocabulary(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        ids: list[int] = self.spell(text.decode()[:_SPELLED])
        return ids


def regex_lark(pattern: str) -> str:
    from llguidance import regex_to_lark

    # Classes such as \w are ASCII, as in the patterns of a JSON schema.
    return f"start: /{regex_to_lark(pattern, 'dw')}/" if pattern else 'start: ""'


def _refusal(name: str, problem: str) -> InputError:
    """llguidance quotes the grammar that it was given, which is not the one the caller wrote."""
    lines = problem.partition("<backtrace>")[0].splitlines()
    lines = [line for line in lines if not re.match(r"\s*((\d+ )?\||\^+$)", line)]
    cause = " ".join(re.sub(r"\bat \d+\(\d+\): |<non-verbose/>", "", " ".join(lines)).split())
    cause = re.sub(r"(\S{60})\S+", r"\1...", cause)
    if "oneOf" in cause:
        cause = 'the branches of a "oneOf" may overlap; use "anyOf", or a required "const" in each'
    return InputError(f"{name} cannot be enforced: {cause[:400].rstrip('.')}.")
