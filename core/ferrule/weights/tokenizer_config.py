"""Gathers a Hugging Face folder's tokenizer, special tokens and chat template under GGUF keys."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ferrule.weights.settings import Settings, read_settings, read_text

TOKENIZER = "tokenizer.json"
TOKENIZER_FILES = (
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
)


def tokenizer_metadata(folder: Path, config: Settings) -> dict[str, Any]:
    """Every file is optional: a model without a tokenizer can still be run on token ids."""
    options = read_settings(folder / "tokenizer_config.json")
    metadata: dict[str, Any] = _chat_templates(folder, options)
    if (folder / TOKENIZER).exists():
        metadata["tokenizer.huggingface.json"] = read_text(folder / TOKENIZER)
    for flag in ("add_bos_token", "add_eos_token"):
        if isinstance(options.get(flag), bool):
            metadata[f"tokenizer.ggml.{flag}"] = options.get(flag)

    vocabulary = _vocabulary(read_settings(folder / TOKENIZER))
    naming = (options, read_settings(folder / "special_tokens_map.json"))
    numbering = (read_settings(folder / "generation_config.json"), config)
    for role, gguf_role in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown")):
        texts = [_token_text(source, f"{role}_token") for source in naming]
        ids = [vocabulary[text] for text in texts if text in vocabulary][:1]
        ids += [token for source in numbering for token in _ids(source, f"{role}_token_id")]
        if ids:
            metadata[f"tokenizer.ggml.{gguf_role}_token_id"] = ids[0]
            if role == "eos":
                metadata["tokenizer.ggml.eos_token_ids"] = list(dict.fromkeys(ids))
    if suppressed := _ids(numbering[0], "suppress_tokens"):
        metadata["tokenizer.ggml.suppress_tokens"] = suppressed
    return metadata


def _chat_templates(folder: Path, options: Settings) -> dict[str, str]:
    key = "tokenizer.chat_template"
    if (folder / "chat_template.jinja").exists():
        return {key: read_text(folder / "chat_template.jinja")}
    if (processor := read_settings(folder / "chat_template.json")).get("chat_template"):
        options = processor  # It is the one that transformers uses with pictures.
    stated = options.get("chat_template", [])
    if isinstance(stated, str):
        return {key: stated}
    templates = {}
    for entry in stated if isinstance(stated, list) else [None]:
        match entry:
            case {"name": str(name), "template": str(template)}:
                templates[key if name == "default" else f"{key}.{name}"] = template
            case _:
                raise options.invalid("chat_template", "a string or a list of named templates")
    return templates


def _vocabulary(tokenizer: Settings) -> dict[Any, int]:
    pieces = tokenizer.section("model").get("vocab", {})
    try:
        if isinstance(pieces, list):  # A unigram model lists pieces with their scores.
            pieces = {piece: token for token, (piece, _) in enumerate(pieces)}
        added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", [])}
        return {text: token for text, token in (pieces | added).items() if _is_id(token)}
    except (KeyError, TypeError, ValueError) as error:
        raise tokenizer.invalid("added_tokens", "a list of tokens beside model.vocab") from error


def _token_text(source: Settings, key: str) -> str | None:
    match source.get(key):
        case str(text) | {"content": str(text)}:
            return text
        case None:
            return None
    raise source.invalid(key, "a token's text")


def _ids(source: Settings, key: str) -> list[int]:
    stated = source.get(key, [])
    # Some configs write -1 for a token that the model does not have.
    ids = [token for token in (stated if isinstance(stated, list) else [stated]) if token != -1]
    if not all(map(_is_id, ids)):
        raise source.invalid(key, "a token id or a list of them")
    return ids


def _is_id(token: object) -> bool:
    return type(token) is int and 0 <= token < 1 << 31
