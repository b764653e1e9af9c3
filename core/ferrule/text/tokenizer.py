"""Text to token ids and back."""

import operator
import re
import reprlib
import secrets
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex

from tokenizers import AddedToken

from ferrule.errors import ContextError, InputError
from ferrule.text.fields import Fields, malformed
from ferrule.text.from_gguf import from_gguf
from ferrule.text.from_json import from_json
from ferrule.text.markers import (
    END_OF_MESSAGE,
    GROUNDING,
    PAGE_NOTATION,
    REPLY_SYNTAX,
    is_marker,
    longest_of,
    well_known_ends,
)
from ferrule.text.vocabulary import Added

# Unicode's White_Space, which is what `tokenizers` strips. Python's own list is longer.
_BLANKS = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)
_SLICE = 1 << 16
_OVERLAP = 256
_WORD_END = re.compile(r"[^\W\d_](?=[ \n,.\u3002\uff0c])")


def check_text(text: object, what: str) -> None:
    if not isinstance(text, str):
        raise InputError(f"{what} must be a str, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{what} has a lone surrogate, U+{ord(text[error.start]):04X}, at character "
            f"{error.start}. It was probably decoded with the wrong encoding."
        ) from None


class Tokenizer:
    """A model's tokenizer, built from its GGUF metadata. Threads may share one.

    Markers (control tokens and turn markers) are found here, and the `tokenizers` pipeline sees
    only the text between them. So a caller can say which occurrences of a marker count.
    """

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        fields = Fields(metadata)
        source = metadata.get("tokenizer.huggingface.json")
        vocabulary = from_gguf(fields) if source is None else from_json(source)
        self._vocabulary = vocabulary
        self.size = vocabulary.size
        self.bos = fields.token("bos", self.size, vocabulary.bos)
        self.eos = fields.token("eos", self.size, vocabulary.eos)
        self.end_tokens = self._read_end_tokens(fields)
        listed = fields.array("suppress_tokens", int) if fields.has("suppress_tokens") else []
        self.suppressed = frozenset(token for token in listed if 0 <= token < self.size)
        """The tokens that the model must never be made to say."""
        self._add_bos = fields.value("add_bos_token", vocabulary.add_bos) or vocabulary.force_bos
        self._add_eos = fields.value("add_eos_token", vocabulary.add_eos)
        self._closer = self.eos
        if vocabulary.spelling == "wordpiece":
            # Not as `add_sep_token` says: that is about what goes between a pair of texts.
            self._add_eos = vocabulary.add_eos
            self._closer = vocabulary.eos

        self._markers = {
            token: entry
            for token, entry in vocabulary.added.items()
            if is_marker(entry) or token in self.end_tokens
        }
        self._markers |= self._untyped_markers(fields)
        self.markers = {entry.text: token for token, entry in self._markers.items()}
        self.added = {entry.text: token for token, entry in vocabulary.added.items()}
        self.marker_pattern = longest_of(self.markers)
        notation = PAGE_NOTATION if GROUNDING in self.added else frozenset()
        self.reserved = self.markers.keys() - notation
        """The markers that only a template may write."""
        self.reserved_pattern = longest_of(self.reserved) if notation else self.marker_pattern
        self._unspellable = frozenset(self._markers) - {vocabulary.unknown}
        visible = REPLY_SYNTAX | notation
        self._shown = {
            token: b""
            for token, entry in self._markers.items()
            if entry.control and entry.text not in visible
        }
        if (end := self.markers.get(END_OF_MESSAGE)) is not None and end not in self.end_tokens:
            self._shown.pop(end, None)

        pipeline = vocabulary.pipeline
        unflagged = [entry.text for entry in self._markers.values() if not entry.control]
        pipeline.add_special_tokens(unflagged)
        pipeline.encode_special_tokens = True
        # Stands in for the marker before a stretch of text, so that it is not taken as the first.
        self._anchor = ""
        if vocabulary.prefix == "first":
            self._anchor = secrets.token_hex(16)
            pipeline.add_tokens([AddedToken(self._anchor, normalized=False)])

    def encode(
        self,
        text: str,
        add_special: bool = True,
        parse_special: bool = True,
        context: int | None = None,
    ) -> list[int]:
        """The ids of `text`.

        `add_special` adds the BOS and EOS that the model expects, unless they are already there.
        Without `parse_special`, a marker in the text is spelled out like any other word.
        A text that is far too long for `context` is refused without being read to its end.
        """
        check_text(text, "The text to tokenize")
        parts = self.marker_pattern.split(text) if parse_special else [text]
        ids = self.encode_parts(parts, context)
        if add_special:
            ids = self.with_bos(ids)
            if self._add_eos and self._closer is not None and ids[1:][-1:] != [self._closer]:
                ids.append(self._closer)
        return ids

    def encode_parts(self, parts: list[str], context: int | None = None) -> list[int]:
        """The ids of plain texts that alternate with markers, as `marker_pattern.split` gives."""
        tokens, texts = [self.markers[marker] for marker in parts[1::2]], parts[::2]
        for index, token in enumerate(tokens):
            if self._markers[token].lstrip:
                texts[index] = texts[index].rstrip(_BLANKS)
            if self._markers[token].rstrip:
                texts[index + 1] = texts[index + 1].lstrip(_BLANKS)
        if context is not None and sum(map(len, parts)) > max(_SLICE, 2 * context):
            self._refuse_excess(texts, context)
        ids: list[int] = []
        for index, text in enumerate(texts):
            if text:
                ids += self._encode_sliced(text, first=index == 0)
            ids += tokens[index : index + 1]
        return ids

    def with_bos(self, ids: list[int]) -> list[int]:
        """`ids`, behind a BOS if the model expects one and they lack it."""
        if self._add_bos and self.bos is not None and ids[:1] != [self.bos]:
            return [self.bos, *ids]
        return ids

    def decode(self, ids: Iterable[SupportsIndex]) -> str:
        """The text of `ids`, markers included, less the spaces that encoding puts in."""
        try:
            tokens = list(map(self._checked, ids))
        except TypeError:
            raise InputError(f"Token ids must be a sequence, not {reprlib.repr(ids)}.") from None
        vocabulary = self._vocabulary
        pieces: list[bytes] = []
        prefixed = vocabulary.prefix != "never"
        for token in tokens:
            piece = vocabulary.piece(token)
            whole = token in vocabulary.added or token in self._markers
            if whole and vocabulary.spelling != "wordpiece":
                leading_bos = not pieces and token == self.bos
                prefixed = vocabulary.prefix == "always" or (prefixed and leading_bos)
            elif prefixed:
                piece, prefixed = piece.removeprefix(b" "), False
            pieces.append(piece)
        return b"".join(pieces).decode(errors="replace")

    def shown(self, token: int) -> bytes:
        """What a generated token adds to a reply: nothing for control tokens and padding."""
        piece = self._shown.get(token)
        if piece is None:
            if token >= self.size:
                return b""
            piece = self._shown[token] = self._vocabulary.piece(self._checked(token))
        return piece

    def _refuse_excess(self, texts: list[str], context: int) -> None:
        """Counts slice by slice. Blind cuts make that count too high, but not twofold."""
        count, read = len(texts) - 1, 0
        for text in texts:
            for start in range(0, len(text) or 1, _SLICE):
                part = text[start : start + _SLICE]
                count += len(self._encode_plain(part, first=False))
                read += len(part)
                if count > 2 * context:
                    guess = max(count, count * sum(map(len, texts)) // max(read, 1))
                    raise ContextError(
                        f"The prompt has about {guess:,} tokens, well over the {context:,} that "
                        "the context holds. Shorten it, or load the model with a larger context.",
                        guess,
                        context,
                    )

    def _encode_sliced(self, text: str, first: bool) -> list[int]:
        """The library holds the GIL and ignores Ctrl-C, so a long text goes in by slices.

        A cut is made at the end of a word, once it is seen that no token spans it. The next slice
        starts a little earlier, so that it is not taken for the start of a text.
        """
        ids: list[int] = []
        start = repeated = cut = 0
        while found := _WORD_END.search(text, cut + _SLICE):
            cut = found.end()
            lead = self._encode_plain(text[cut - _OVERLAP : cut], first)
            if (
                self._encode_plain(text[cut - _OVERLAP : cut + _OVERLAP], first)[: len(lead)]
                == lead
            ):
                ids += self._encode_plain(text[start:cut], first)[repeated:]
                start, repeated = cut - _OVERLAP, len(lead)
        return ids + self._encode_plain(text[start:], first)[repeated:]

    def _encode_plain(self, text: str, first: bool) -> list[int]:
        pipeline = self._vocabulary.pipeline
        anchor = "" if first else self._anchor
        # `encode` runs on the calling thread; the batch calls would start the library's pool.
        ids: list[int] = pipeline.encode(anchor + text, add_special_tokens=False).ids
        if anchor:
            del ids[0]
        if self._unspellable.isdisjoint(ids):
            return ids
        return [part for token in ids for part in self._spelled_out(token)]

    def _spelled_out(self, token: int) -> list[int]:
        """In some vocabularies merges lead to a marker. Plain text gets its letters instead."""
        if token not in self._unspellable:
            return [token]
        model = self._vocabulary.pipeline.model
        return [part.id for letter in self._markers[token].text for part in model.tokenize(letter)]

    def _checked(self, value: SupportsIndex) -> int:
        try:
            token = operator.index(value)
        except TypeError:
            token = None
        if token is None or isinstance(value, bool):
            raise InputError(f"A token id must be an integer, not {reprlib.repr(value)}.")
        if not 0 <= token < self.size:
            raise InputError(f"Token id {token} is out of range: ids go from 0 to {self.size - 1}.")
        return token

    def _read_end_tokens(self, fields: Fields) -> frozenset[int]:
        listed = fields.array("eos_token_ids", int) if fields.has("eos_token_ids") else []
        if not all(0 <= token < self.size for token in listed):
            raise malformed(
                f"tokenizer.ggml.eos_token_ids is {reprlib.repr(listed)}, "
                f"but there are {self.size:,} tokens"
            )
        named = [self.eos, fields.token("eot", self.size), fields.token("eom", self.size)]
        known = well_known_ends(self._vocabulary.added)
        return frozenset(token for token in (*listed, *named, *known) if token is not None)

    def _untyped_markers(self, fields: Fields) -> dict[int, Added]:
        """Token types are optional in a GGUF. Without them, only the named tokens are markers."""
        if fields.has("token_type") or not fields.has("tokens"):
            return {}
        return {
            token: Added(text, control=True)
            for token in (self.bos, *self.end_tokens)
            if token is not None and (text := self._vocabulary.pipeline.id_to_token(token))
        }
