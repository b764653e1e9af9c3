"""The bytes that each token adds to a reply, and the tokens that add a given text."""

from collections.abc import Iterable
from functools import cached_property

from ferrule.text.markers import longest_of
from ferrule.text.tokenizer import Tokenizer


class Spelling:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, syntax: Iterable[str]) -> None:
        """The markers that occur in `syntax` are read as their text, although they are hidden."""
        self._tokenizer = tokenizer
        self._size = min(vocabulary, tokenizer.size)
        forms = "\0".join(syntax)
        self._markers = {
            text: token
            for text, token in tokenizer.markers.items()
            if text in forms and token < self._size and token not in tokenizer.end_tokens
        }
        self._marker_pattern = longest_of(self._markers)
        self._shown = {token: text.encode() for text, token in self._markers.items()}

    def piece(self, token: int) -> bytes:
        return self._shown.get(token) or self._tokenizer.shown(token)

    @cached_property
    def pieces(self) -> list[bytes]:
        """What each token can spell under a grammar. One that it must not use is empty."""
        pieces = list(map(self.piece, range(self._size)))
        for token in self._tokenizer.end_tokens | self._tokenizer.suppressed:
            pieces[token : token + 1] = [b""] * (token < self._size)
        # No UTF-8 has this byte, and llguidance gives it a meaning of its own.
        return [b"" if b"\xff" in piece else piece for piece in pieces]

    def spell(self, text: str) -> list[int]:
        """Tokens that add exactly `text`: the tokenizer's own choice, where that does."""
        ids: list[int] = []
        for index, part in enumerate(self._marker_pattern.split(text)):
            if part:
                ids += [self._markers[part]] if index % 2 else self.spell_plain(part)
        return ids

    def spell_plain(self, text: str) -> list[int]:
        """Like `spell`, for a caller's text, in which a marker stays text."""
        wanted, pieces = text.encode(), self.pieces
        # SentencePiece puts a space before a text. Behind a line break, that can be cut off.
        for lead in ("", "\n"):
            ids = self._tokenizer.encode(lead + text, add_special=False, parse_special=False)
            spelled = [pieces[token] if token < self._size else b"" for token in ids]
            for start in range(3):
                if all(spelled[start:]) and b"".join(spelled[start:]) == wanted:
                    return ids[start:]
        return self._longest_first(wanted)

    def _longest_first(self, text: bytes) -> list[int]:
        """A byte that has no token is left out."""
        ids, start = [], 0
        while start < len(text):
            sizes = range(min(32, len(text) - start), 0, -1)
            size = next((n for n in sizes if text[start : start + n] in self._tokens), 0)
            ids += [self._tokens[text[start : start + size]]] if size else []
            start += size or 1
        return ids

    @cached_property
    def _tokens(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self.pieces)}
