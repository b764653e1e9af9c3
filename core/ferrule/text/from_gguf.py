"""Builds a vocabulary from the arrays in a GGUF header."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from ferrule.errors import ModelError
from ferrule.text.fields import Fields, malformed
from ferrule.text.pretokenizers import PRE_TOKENIZERS
from ferrule.text.vocabulary import SPACE, Added, Prefix, Vocabulary


class Kind(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_GEMMA_MARKERS = frozenset({"<eos>", "<start_of_turn>", "<end_of_turn>", "<|turn>", "<turn|>"})
"""Some files type these as normal, as Gemma 4's do `<eos>` when their EOS is `<turn|>`."""


@dataclass(frozen=True)
class _Table:
    tokens: list[str]
    kinds: list[int]
    added: dict[int, Added]


def from_gguf(fields: Fields) -> Vocabulary:
    name = fields.value("model", "")
    if name not in _BUILDERS:
        problem = f"a tokenizer of the unknown kind {name!r}" if name else "no tokenizer"
        raise ModelError(
            f"The model has {problem} (tokenizer.ggml.model). "
            f"Use a model with one of: {', '.join(_BUILDERS)}."
        )
    table = _read_table(fields)
    vocabulary = _BUILDERS[name](fields, table)
    vocabulary.pipeline.add_tokens(
        [
            AddedToken(added.text, normalized=False, rstrip=added.rstrip)
            for added in table.added.values()
            if not added.control
        ]
    )
    return vocabulary


def _read_table(fields: Fields) -> _Table:
    tokens = fields.array("tokens", str)
    if not tokens:
        raise malformed("tokenizer.ggml.tokens is empty")
    kinds: list[int] = [Kind.NORMAL] * len(tokens)
    if fields.has("token_type"):
        kinds = fields.array("token_type", int, length=len(tokens))
    if fields.value("model", "") in ("llama", "gemma4"):
        kinds = [
            Kind.CONTROL if text in _GEMMA_MARKERS and kind == Kind.NORMAL else kind
            for text, kind in zip(tokens, kinds, strict=True)
        ]
    # Phi-3's markers swallow the blanks after them, which only its name gives away.
    name = str(fields.metadata.get("general.name", "")).lower()
    phi3 = "phi-3" in name or "phi3" in name
    whole = {Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED}
    added = {
        token: Added(
            text,
            control=kind != Kind.USER_DEFINED,
            rstrip=phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, (text, kind) in enumerate(zip(tokens, kinds, strict=True))
        if kind in whole and text
    }
    return _Table(tokens, kinds, added)


def _index(tokens: list[str]) -> dict[str, int]:
    ids = {text or f"[EMPTY_{token}]": token for token, text in enumerate(tokens)}
    if len(ids) < len(tokens):
        twice = next(text for token, text in enumerate(tokens) if ids.get(text, token) != token)
        raise malformed(f"tokenizer.ggml.tokens lists {twice!r} twice")
    return ids


def _listed_merges(fields: Fields, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in fields.array("merges", str):
        cut = merge.find(" ", 1)
        left, right = merge[:cut], merge[cut + 1 :]
        if cut < 0 or left not in ids or right not in ids or left + right not in ids:
            raise malformed(f"the merge {merge!r} does not join two tokens into a third")
        merges.append((left, right))
    return merges


def _scored_merges(fields: Fields, table: _Table) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours whose union scores best; this ranks every such pair."""
    scores = fields.array("scores", float, int, length=len(table.tokens))
    pieces = {
        text: score
        for text, score, kind in zip(table.tokens, scores, table.kinds, strict=True)
        if kind == Kind.NORMAL
    }
    lengths = sorted(set(map(len, pieces)) - {0})
    cuts = {length: lengths[:index] for index, length in enumerate(lengths)}
    # Among equal scores the leftmost pair wins, so a piece that has begun to grow goes on.
    ranked = sorted(
        (-score, -cut, text)
        for text, score in pieces.items()
        for cut in cuts.get(len(text), ())
        if text[:cut] in pieces and text[cut:] in pieces
    )
    return [(text[:-cut], text[-cut:]) for _, cut, text in ranked]


def _byte_level(fields: Fields, table: _Table) -> Vocabulary:
    name = fields.value("pre", "")
    if name not in PRE_TOKENIZERS:
        problem = f"the unknown pre-tokenizer {name!r}" if name else "no pre-tokenizer"
        raise ModelError(
            f"The model names {problem} (tokenizer.ggml.pre), so its text cannot be split as in "
            "training. Load it from its safetensors folder, or use a model with one of: "
            f"{', '.join(sorted(PRE_TOKENIZERS))}."
        )
    family = PRE_TOKENIZERS[name]
    ids = _index(table.tokens)
    merges = _listed_merges(fields, ids)
    pipeline = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=family.whole_words))
    if fields.value("normalizer.nfc", False):
        pipeline.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in family.patterns]
    to_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_letters])
    return Vocabulary(pipeline, len(ids), table.added, "bytes", add_bos=family.add_bos)


def _sentencepiece(fields: Fields, table: _Table) -> Vocabulary:
    ids = _index(table.tokens)
    unknown = fields.token("unknown", len(ids), ids.get("<unk>"))
    model = models.BPE(
        ids,
        _scored_merges(fields, table),
        unk_token=None if unknown is None else table.tokens[unknown],
        fuse_unk=True,
        byte_fallback=True,
    )
    pipeline = tokenizers.Tokenizer(model)
    scheme = fields.value("metaspace.prepend_scheme", "always")
    escape = normalizers.Replace(" ", SPACE)
    prefix: Prefix
    if scheme == "never" or not fields.value("add_space_prefix", True):
        prefix, pipeline.normalizer = "never", escape
    elif scheme == "always":
        prefix = "always"
        pipeline.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), escape])
    elif scheme == "first":
        prefix = "first"
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        raise malformed(f"tokenizer.ggml.metaspace.prepend_scheme is {scheme!r}")
    return Vocabulary(
        pipeline,
        len(ids),
        table.added,
        "sentencepiece",
        prefix,
        bos=ids.get("<s>"),
        eos=ids.get("</s>"),
        unknown=unknown,
        add_bos=True,
    )


def _unigram(fields: Fields, table: _Table) -> Vocabulary:
    ids = _index(table.tokens)
    scores = fields.array("scores", float, int, length=len(ids))
    unknown = fields.token("unknown", len(ids), ids.get("<unk>"))
    plain = [score for score, kind in zip(scores, table.kinds, strict=True) if kind == Kind.NORMAL]
    if unknown is None or not plain or not all(map(math.isfinite, plain)):
        raise malformed("a unigram vocabulary needs an unknown token, and pieces with real scores")
    # The library would find any piece in a text. One with a space in it is never found, and the
    # lowest score stays that of a real piece, since an unknown letter's is set by it.
    lowest, found = float(min(plain)), (Kind.NORMAL, Kind.USER_DEFINED, Kind.BYTE)
    pieces = [
        (text if kind in found else f" {token}", float(score) if kind == Kind.NORMAL else lowest)
        for token, (text, score, kind) in enumerate(zip(ids, scores, table.kinds, strict=True))
    ]
    pipeline = tokenizers.Tokenizer(models.Unigram(pieces, unknown, Kind.BYTE in table.kinds))
    steps = [_charsmap(fields)] if fields.has("precompiled_charsmap") else []
    if fields.value("remove_extra_whitespaces", False):
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    prefix: Prefix = "always" if fields.value("add_space_prefix", False) else "never"
    if prefix == "always":
        steps.append(normalizers.Prepend(SPACE))
    pipeline.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    # Nor is a byte's name, written out, that byte.
    pipeline.pre_tokenizer = pre_tokenizers.Split(Regex(r"<(?=0x\h\h>)"), "merged_with_previous")
    return Vocabulary(pipeline, len(ids), table.added, "sentencepiece", prefix, unknown=unknown)


def _charsmap(fields: Fields) -> normalizers.Normalizer:
    """SentencePiece's table of replacements: the size of a trie, the trie, and their texts."""
    table = bytes(byte & 0xFF for byte in fields.array("precompiled_charsmap", int))
    if 1024 <= int.from_bytes(table[:4], "little") <= len(table) - 4:
        with contextlib.suppress(Exception):  # The library raises nothing narrower.
            return normalizers.Precompiled(table)
    raise malformed("tokenizer.ggml.precompiled_charsmap is damaged")


def _gemma4(fields: Fields, table: _Table) -> Vocabulary:
    ids = _index(table.tokens)
    model = models.BPE(ids, _listed_merges(fields, ids), byte_fallback=True)
    pipeline = tokenizers.Tokenizer(model)
    pipeline.normalizer = normalizers.Replace(" ", SPACE)
    pipeline.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    return Vocabulary(
        pipeline, len(ids), table.added, "sentencepiece", bos=ids.get("<bos>"), force_bos=True
    )


def _wordpiece(fields: Fields, table: _Table) -> Vocabulary:
    # A GGUF marks the pieces that start a word; WordPiece marks those that continue one.
    tokens = [
        text if token in table.added else text[1:] if text.startswith(SPACE) else "##" + text
        for token, text in enumerate(table.tokens)
    ]
    ids = _index(tokens)
    unknown = fields.token("unknown", len(ids), ids.get("[UNK]"))
    if unknown is None or not tokens[unknown]:
        raise malformed("a WordPiece vocabulary needs tokenizer.ggml.unknown_token_id")
    pipeline = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=tokens[unknown]))
    lowercase = fields.value("normalizer.lowercase", True)
    pipeline.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=fields.value("normalizer.strip_accents", lowercase)
    )
    pipeline.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return Vocabulary(
        pipeline,
        len(ids),
        table.added,
        "wordpiece",
        "first",
        bos=fields.token("cls", len(ids), ids.get("[CLS]")),
        eos=fields.token("seperator", len(ids), ids.get("[SEP]")),  # The format's own spelling.
        unknown=unknown,
        add_bos=True,
        add_eos=True,
    )


_BUILDERS: dict[str, Callable[[Fields, _Table], Vocabulary]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "gemma4": _gemma4,
    "bert": _wordpiece,
    "t5": _unigram,
}
