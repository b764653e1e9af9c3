"""The tokens that give a prompt its structure: which they are, and where a text spells them."""

import os.path
import re
from collections.abc import Iterable, Mapping
from itertools import groupby

from ferrule.text.fields import malformed
from ferrule.text.vocabulary import Added

_END_OF_TURN = frozenset(
    {
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|eot|>",
        "<|end|>",
        "<|return|>",
        "<|call|>",
        "<|calls|>",
        "<|flush|>",
        "<|END_OF_TURN_TOKEN|>",
        "<｜end▁of▁sentence｜>",
        "<end_of_turn>",
        "<end_of_utterance>",
        "<turn|>",
        "<|tool_response>",
        "<eos>",
        "</s>",
        "<EOT>",
        "[EOT]",
        "[EOS]",
    }
)

# Gemma 4 and gpt-oss frame reasoning and tool calls with these, so a reply's parser must see them.
REPLY_SYNTAX = frozenset(
    {
        "<|channel>",
        "<channel|>",
        "<|tool_call>",
        "<tool_call|>",
        "<|tool_response>",
        "<tool_response|>",
        '<|"|>',
        "<|start|>",
        "<|channel|>",
        "<|constrain|>",
        "<|message|>",
    }
)


GROUNDING = "<|grounding|>"
PAGE_NOTATION = frozenset(
    {GROUNDING, "<|ref|>", "<|/ref|>", "<|det|>", "<|/det|>", "<td>", "</td>", "<tr>", "</tr>"}
)
"""In DeepSeek-OCR, whose vocabulary has the first, users write these and read them in replies."""

END_OF_MESSAGE = "<|end|>"
"""In gpt-oss it closes one of a reply's several messages. Elsewhere it ends the reply."""


def well_known_ends(added: Mapping[int, Added]) -> set[int]:
    ends = {entry.text: token for token, entry in added.items() if entry.text in _END_OF_TURN}
    if "<|return|>" in ends or "<|flush|>" in ends:
        ends.pop(END_OF_MESSAGE, None)
    if "<turn|>" in ends or "<end_of_turn>" in ends:
        ends.pop("</s>", None)  # To Gemma it is an HTML tag.
    return set(ends.values())


def is_marker(entry: Added) -> bool:
    """Some models, such as Command R, leave their turn markers unflagged; the bars tell."""
    barred = entry.text.startswith(("<|", "<｜")) and entry.text.endswith(("|>", "｜>"))
    return entry.control or barred or entry.text in REPLY_SYNTAX


def longest_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `texts`, at a cost that does not grow with their number."""
    ordered = sorted(texts)
    try:
        return re.compile(f"({_trie(ordered)})" if ordered else "(?!)")
    except RecursionError:
        raise malformed("hundreds of its markers begin with one another") from None


def _trie(texts: list[str]) -> str:
    shared = os.path.commonprefix(texts)  # noqa: RUF071 (by character is the point)
    tails = [text[len(shared) :] for text in texts if text != shared]
    if not tails:
        return re.escape(shared)
    branches = "|".join(_trie(list(group)) for _, group in groupby(tails, lambda tail: tail[0]))
    return f"{re.escape(shared)}(?:{branches}){'?' if len(tails) < len(texts) else ''}"
