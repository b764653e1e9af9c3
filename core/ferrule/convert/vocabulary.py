"""Rewrites a `tokenizer.json` as GGUF's vocabulary arrays, or says why that cannot be done.

A wrong vocabulary gives plausible ids and a subtly worse model. So the result is loaded, and must
give the source's ids on a set of probes.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from tokenizers import Regex, models, normalizers, pre_tokenizers

from ferrule.convert.probes import added_probes, plain_probes
from ferrule.errors import ModelError
from ferrule.text import Tokenizer
from ferrule.text.from_gguf import Kind
from ferrule.text.from_json import from_json
from ferrule.text.markers import REPLY_SYNTAX
from ferrule.text.pretokenizers import PRE_TOKENIZERS, PreTokenizer
from ferrule.text.vocabulary import SPACE, Vocabulary

TOKENIZER_JSON = "tokenizer.huggingface.json"

_TEMPLATE = "tokenizer.chat_template."
_BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))


class _InexpressibleError(Exception):
    pass


def with_arrays(source: str, metadata: Mapping[str, Any], rows: int | None) -> dict[str, Any]:
    """`metadata`, with arrays for an embedding of `rows` in place of its `tokenizer.json`."""
    vocabulary = from_json(metadata[TOKENIZER_JSON])
    result = {key: value for key, value in metadata.items() if key != TOKENIZER_JSON}
    try:
        rows = rows or vocabulary.size
        fields = _arrays(vocabulary, rows, metadata.get("general.architecture"))
        fields |= _special(vocabulary, metadata)
        result |= {f"tokenizer.ggml.{name}": value for name, value in fields.items()}
        _compare(vocabulary, Tokenizer(result), rows)
    except _InexpressibleError as cause:
        raise ModelError(
            f"The tokenizer of {source} cannot be written as a GGUF vocabulary: {cause}. "
            "Ferrule can run the model without converting it."
        ) from None
    if names := [key.removeprefix(_TEMPLATE) for key in result if key.startswith(_TEMPLATE)]:
        result["tokenizer.chat_templates"] = names
    return result


def _arrays(vocabulary: Vocabulary, rows: int, architecture: object) -> dict[str, Any]:
    # The library writes every option out, and merges in one form, whatever the file's age.
    model = json.loads(vocabulary.pipeline.to_str())["model"]
    if model["type"] not in ("BPE", "WordPiece"):
        raise _InexpressibleError(f"it is {model['type']}, and not BPE or WordPiece")
    if model["type"] == "BPE" and (model["dropout"] or model["continuing_subword_prefix"]):
        raise _InexpressibleError("its BPE has dropout or a prefix for subwords")
    # Gemma 3's smallest model has no row for the control token that stands for an image.
    spelled = (token for token, added in vocabulary.added.items() if not added.control)
    if max([*model["vocab"].values(), *spelled], default=0) >= rows:
        raise _InexpressibleError(f"it has {vocabulary.size:,} tokens for {rows:,} embeddings")
    tokens = [f"[PAD{token}]" for token in range(rows)]
    kinds = [Kind.UNUSED] * rows
    bytewise = vocabulary.spelling == "bytes"
    for text, token in model["vocab"].items():
        tokens[token] = text
        kinds[token] = Kind.BYTE if text in _BYTES and not bytewise else Kind.NORMAL
    for token, added in vocabulary.added.items():
        if token < rows:
            # llama.cpp hides control tokens from the parser of a reply.
            hidden = added.control and added.text not in REPLY_SYNTAX
            tokens[token], kinds[token] = added.text, Kind.CONTROL if hidden else Kind.USER_DEFINED
            if token == vocabulary.unknown and vocabulary.spelling == "sentencepiece":
                kinds[token] = Kind.UNKNOWN
    if model["type"] == "WordPiece":
        family = _wordpiece(vocabulary, tokens, kinds)
    elif bytewise:
        family = _byte_level(vocabulary, model)
    else:
        family = _sentencepiece(vocabulary, model, tokens, by_merges=architecture == "gemma4")
    return {"tokens": tokens, "token_type": list(map(int, kinds))} | family


def _wordpiece(vocabulary: Vocabulary, tokens: list[str], kinds: list[Kind]) -> dict[str, Any]:
    normalizer = vocabulary.pipeline.normalizer
    if not isinstance(normalizer, normalizers.BertNormalizer):
        raise _InexpressibleError("it is WordPiece without BERT's normalizer")
    if None in (vocabulary.eos, vocabulary.unknown):
        raise _InexpressibleError("it is WordPiece without a separator or an unknown token")
    # A GGUF marks the pieces that start a word, and not those that continue one.
    marked = [
        text if kind != Kind.NORMAL else text[2:] if text.startswith("##") else SPACE + text
        for text, kind in zip(tokens, kinds, strict=True)
    ]
    lowercase, strips = normalizer.lowercase, normalizer.strip_accents
    return {
        "model": "bert",
        "pre": "default",
        "tokens": marked,
        "seperator_token_id": vocabulary.eos,  # The format's own spelling.
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strips is None else strips,
    }


def _byte_level(vocabulary: Vocabulary, model: dict[str, Any]) -> dict[str, Any]:
    pipeline, probes = vocabulary.pipeline, plain_probes()
    normal = (
        [pipeline.normalizer.normalize_str(t) for t in probes] if pipeline.normalizer else probes
    )
    if normal not in (probes, list(map(normalizers.NFC().normalize_str, probes))):
        raise _InexpressibleError(
            f"it normalizes text ({pipeline.normalizer!s:.60}), and GGUF has a key only for NFC"
        )

    def words(splitter: Any, text: str) -> list[str]:
        return [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else []

    expected = {text: words(pipeline.pre_tokenizer, text) for text in probes}
    # Of the names that mean the same, the first is the one that most runtimes know.
    names = {family: name for name, family in reversed(PRE_TOKENIZERS.items())}
    splitters = {family: _splitter(family) for family in reversed(names)}
    fitting = [
        family
        for family, splitter in splitters.items()
        if all(words(splitter, text) == split for text, split in expected.items())
    ]
    if not fitting:
        raise _InexpressibleError("GGUF has no name for the way its pre-tokenizer splits text")
    family = min(fitting, key=lambda family: family.whole_words != model["ignore_merges"])
    if family.whole_words != model["ignore_merges"]:
        _require_merges_reach_every_word(vocabulary, model)
    merges = [" ".join(merge) for merge in model["merges"]]
    fields = {"model": "gpt2", "pre": names[family], "merges": merges, "add_space_prefix": False}
    return fields if normal == probes else fields | {"normalizer.nfc": True}


def _splitter(family: PreTokenizer) -> pre_tokenizers.PreTokenizer:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in family.patterns]
    to_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*splits, to_letters])


def _require_merges_reach_every_word(vocabulary: Vocabulary, model: dict[str, Any]) -> None:
    """If they do, it does not matter whether a word is looked up before it is merged."""
    merging = models.BPE(model["vocab"], list(map(tuple, model["merges"])))
    for word, token in model["vocab"].items():
        if token not in vocabulary.added and len(merging.tokenize(word)) > 1:
            raise _InexpressibleError(
                f"no GGUF pre-tokenizer with its pattern has ignore_merges set to "
                f"{str(model['ignore_merges']).lower()}, which decides the ids of {word!r:.40}"
            )


def _sentencepiece(
    vocabulary: Vocabulary, model: dict[str, Any], tokens: list[str], *, by_merges: bool
) -> dict[str, Any]:
    if not (model["byte_fallback"] and _BYTES.issubset(tokens)):
        raise _InexpressibleError("it has no tokens for single bytes, which llama.cpp needs")
    if vocabulary.prefix == "first":
        raise _InexpressibleError(
            "it puts a space only before the first text (prepend_scheme 'first'), and llama.cpp "
            "would put one after every special token too"
        )
    if by_merges:
        merges = [" ".join(merge) for merge in model["merges"]]
        return {"model": "gemma4", "merges": merges, "add_space_prefix": False}
    # SentencePiece joins the pair whose union scores best, so an earlier merge is a higher score.
    ranks = {"".join(merge): rank for rank, merge in reversed([*enumerate(model["merges"])])}
    scores = [-float(ranks.get(text, len(model["merges"]))) for text in tokens]
    prefixed = vocabulary.prefix == "always"
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefixed}


def _special(vocabulary: Vocabulary, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Everything is stated, because each runtime has defaults of its own."""
    fields: dict[str, Any] = {}
    ids = {"bos": vocabulary.bos, "eos": vocabulary.eos, "unknown": vocabulary.unknown}
    for role, default in ids.items():
        if (token := metadata.get(f"tokenizer.ggml.{role}_token_id", default)) is not None:
            fields[f"{role}_token_id"] = token
    for role, default in (("bos", vocabulary.add_bos), ("eos", vocabulary.add_eos)):
        wanted = metadata.get(f"tokenizer.ggml.add_{role}_token", default)
        fields[f"add_{role}_token"] = wanted and f"{role}_token_id" in fields
    # llama.cpp has no list of end tokens, but it stops at these two as well.
    others = metadata.get("tokenizer.ggml.eos_token_ids", [])[1:]
    return fields | dict(zip(("eot_token_id", "eom_token_id"), others, strict=False))


def _compare(vocabulary: Vocabulary, converted: Tokenizer, rows: int) -> None:
    added = added_probes(entry.text for token, entry in vocabulary.added.items() if token < rows)
    for text in (*plain_probes(), *added):
        expected = vocabulary.pipeline.encode(text, add_special_tokens=False).ids
        if converted.encode(text, add_special=False) != expected:
            raise _InexpressibleError(f"the ids of {text[:60]!r} would change")
