"""Builds a vocabulary from the text of a `tokenizer.json`."""

import json
from collections.abc import Iterator
from typing import Any

import tokenizers

from ferrule.errors import ModelError
from ferrule.text.fields import malformed
from ferrule.text.vocabulary import SPACE, Added, Prefix, Spelling, Vocabulary


def from_json(source: object) -> Vocabulary:
    if not isinstance(source, str):
        raise malformed("tokenizer.huggingface.json is not text")
    try:
        config = json.loads(source)
        _check_merges(config["model"])
        pipeline = tokenizers.Tokenizer.from_str(source)
        # A file saved in training may still cut or pad every text.
        pipeline.no_truncation()
        pipeline.no_padding()
        sample = pipeline.encode("a")
    except Exception as error:  # The library raises nothing more specific.
        raise malformed(f"its tokenizer.json cannot be read ({error})") from error

    model = config["model"]
    added = {
        token: Added(entry.content, entry.special, entry.lstrip, entry.rstrip)
        for token, entry in pipeline.get_added_tokens_decoder().items()
    }
    listed = model["vocab"]
    last = max(listed.values(), default=-1) if isinstance(listed, dict) else len(listed) - 1
    steps = [
        step for stage in ("normalizer", "pre_tokenizer") for step in _steps(config.get(stage))
    ]
    spelling = _spelling(config)
    framed = sample.special_tokens_mask or [0]
    return Vocabulary(
        pipeline,
        max([last, *added]) + 1,
        added,
        spelling,
        "first" if spelling == "wordpiece" else _prefix(steps),
        bos=sample.ids[0] if framed[0] else None,
        eos=sample.ids[-1] if framed[-1] else None,
        unknown=model.get("unk_id", pipeline.token_to_id(model.get("unk_token") or "")),
        add_bos=bool(framed[0]),
        add_eos=bool(framed[-1]),
    )


def _check_merges(model: dict[str, Any]) -> None:
    """The library panics, and prints, on a merge that is longer than every token."""
    if model.get("continuing_subword_prefix"):
        return
    listed = model["vocab"]
    for merge in model.get("merges", ()):
        if "".join(merge.split(" ") if isinstance(merge, str) else merge) not in listed:
            raise ValueError(f"the merge {merge!r} does not give a token")


def _steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """The steps of one stage of the pipeline, with sequences opened."""
    if stage:
        yield stage
        for key in ("normalizers", "pretokenizers", "decoders"):
            for step in stage.get(key, ()):
                yield from _steps(step)


def _spelling(config: dict[str, Any]) -> Spelling:
    steps = [*_steps(config.get("decoder")), *_steps(config.get("pre_tokenizer"))]
    kinds = {step.get("type") for step in steps}
    if not config["model"].get("end_of_word_suffix"):
        if "ByteLevel" in kinds:
            return "bytes"
        if "WordPiece" in kinds:
            return "wordpiece"
        if "Metaspace" in kinds or any(step.get("pattern") == {"String": SPACE} for step in steps):
            return "sentencepiece"
    raise ModelError(
        "The model's tokenizer.json has an unknown kind of decoder. "
        "Use a model with a byte-level, SentencePiece or WordPiece vocabulary."
    )


def _prefix(steps: list[dict[str, Any]]) -> Prefix:
    for step in steps:
        if step.get("type") == "Metaspace":
            scheme: Prefix = step.get("prepend_scheme", "always")
            return scheme
        if step.get("type") == "Prepend" or step.get("add_prefix_space"):
            return "always"
    return "never"
