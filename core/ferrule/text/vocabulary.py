"""What a tokenizer is built from, whichever file described it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import tokenizers

Spelling = Literal["bytes", "sentencepiece", "wordpiece"]
Prefix = Literal["always", "first", "never"]

SPACE = "▁"


def _byte_alphabet() -> dict[str, bytes]:
    """GPT-2's letters: a printable byte stands for itself, the rest count up from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)).difference(printable))
    alphabet = {chr(byte): bytes([byte]) for byte in printable}
    return alphabet | {chr(0x100 + index): bytes([byte]) for index, byte in enumerate(others)}


_BYTE_LETTERS = _byte_alphabet()
_BYTE_TOKENS = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}


@dataclass(frozen=True)
class Added:
    """A token that is matched whole, before the text around it is split into words."""

    text: str
    control: bool
    lstrip: bool = False
    rstrip: bool = False


@dataclass(frozen=True)
class Vocabulary:
    """A `tokenizers` pipeline, with the facts about it that the pipeline does not expose."""

    pipeline: tokenizers.Tokenizer
    size: int
    added: Mapping[int, Added]
    spelling: Spelling
    # Which stretches of text between added tokens get a space put in front of them.
    prefix: Prefix = "never"
    # What holds unless the metadata says otherwise.
    bos: int | None = None
    eos: int | None = None
    unknown: int | None = None
    add_bos: bool = False
    add_eos: bool = False
    # Gemma 4 needs its BOS even where the file says not to add it.
    force_bos: bool = False

    def piece(self, token: int) -> bytes:
        """The bytes that a token stands for in the middle of a text."""
        added = self.added.get(token)
        text: str = added.text if added else self.pipeline.id_to_token(token) or ""
        if self.spelling == "wordpiece":
            return (text[2:] if text.startswith("##") else " " + text).encode()
        if added and (added.control or self.spelling == "bytes" or text.strip(SPACE)):
            return text.encode()
        if self.spelling == "sentencepiece":
            return _BYTE_TOKENS.get(text) or text.replace(SPACE, " ").encode()
        return b"".join(_BYTE_LETTERS.get(letter) or letter.encode() for letter in text)
