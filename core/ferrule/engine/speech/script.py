"""Prepares a text as the model was trained to read it, and cuts it into what it can say at once."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tokenizers import normalizers

from ferrule.engine.speech.packs import Pack
from ferrule.errors import InputError
from ferrule.models.pocket_codec import FRAME, SAMPLE_RATE
from ferrule.text import Tokenizer
from ferrule.text.tokenizer import check_text

MAX_CHARACTERS = 100_000
CHUNK_TOKENS = 50
"""Past this, the model skips words."""
_SHORT_WORDS = 4
_PADDING = " " * 8
MOST_TOKENS = CHUNK_TOKENS + len(_PADDING)

_CUTS = (
    re.compile(r"""(?:(?<=[.!?…] )|(?<=[.!?…]["'”’»)\]] ))(?![.!?…»])"""),
    re.compile(r"(?<=[,:–—] )"),
    re.compile(r"(?<= )"),
    re.compile(r"(?<=.)"),
)
"""After sentences, clauses, words and letters. Each is for what the one before left too long."""
_WEAK_ENDS, _CLOSERS = ",:-–— ", "\"'”’)]» "
_APOSTROPHES = dict.fromkeys("‘’", "'")
_LEFT_OVER = re.compile("(?<=[.!?…]) ?[,:]")
"""As in: Hi?, she said."""


@dataclass(frozen=True)
class Line:
    ids: list[int]
    tail: int
    """The frames from the one that ends the speech on."""

    @property
    def most_frames(self) -> int:
        return frame_cap(len(self.ids))


def frame_cap(tokens: int) -> int:
    """For a line whose end the model misses: a second for three tokens, and two more."""
    return math.ceil((tokens / 3 + 2) * SAMPLE_RATE / FRAME)


def plain(text: str) -> str:
    """On one line. A NUL or another control code is kept, as any other character is."""
    if isinstance(text, str) and len(text) > MAX_CHARACTERS:
        raise InputError(
            f"The text has over {MAX_CHARACTERS:,} characters, the most that one call speaks. "
            "Split it."
        )
    check_text(text, "The text to speak")
    return _one_line(text.removeprefix("\ufeff").replace(";", ","))


def _one_line(text: str) -> str:
    text = " ".join(text.split())
    if not any(map(str.isprintable, text.replace(" ", ""))):
        raise InputError("There is nothing to say: the text has no words.")
    return text


class Script:
    def __init__(self, tokenizer: Tokenizer, pack: Pack) -> None:
        self._tokenizer = tokenizer
        self._pack = pack

    def lines(self, text: str) -> Iterator[Line]:
        """The text is checked at once, and cut as the lines are asked for."""
        # The standard library takes the square of the length of a run of accents.
        text = normalizers.NFC().normalize_str(plain(text))
        spelled = text.translate(str.maketrans({**_APOSTROPHES, **self._pack.unseen}))
        return map(self._line, self._chunks(_LEFT_OVER.sub("", _one_line(spelled))))

    def _chunks(self, text: str) -> Iterator[str]:
        chunk = ""
        for part in self._parts(text, 0):
            if chunk.strip() and not self._fits(chunk + part):
                yield chunk
                chunk = ""
            chunk += part
        if chunk.strip():
            yield chunk

    def _parts(self, text: str, level: int) -> Iterator[str]:
        if level == len(_CUTS) or self._fits(text):
            yield text
            return
        for part in filter(None, _CUTS[level].split(text)):
            yield from self._parts(part, level + 1)

    def _fits(self, text: str) -> bool:
        return len(self._encode(_as_sentence(text))) <= CHUNK_TOKENS

    def _line(self, chunk: str) -> Line:
        short, pack = len(chunk.split()) <= _SHORT_WORDS, self._pack
        ids = self._encode(_PADDING * (short and pack.pads_short_text) + _as_sentence(chunk))
        if len(ids) > MOST_TOKENS:
            raise InputError(f"This model's tokenizer makes {len(ids):,} tokens of {chunk!r:.80}.")
        return Line(ids, pack.tail or (5 if short else 3))

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special=False, parse_special=False)


def _as_sentence(text: str) -> str:
    text = text.strip()
    words = text.rstrip(_CLOSERS)
    if (bare := words.rstrip(_WEAK_ENDS)) != words:
        text = f"{bare}.{text[len(words) :]}"
    elif not words.endswith((*".!?…",)):
        text += "."
    return text[:1].upper() + text[1:]
