"""How each family of models writes its reasoning and its tool calls, as its template shows."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, Literal

TEMPLATE = "tokenizer.chat_template"
GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True)
class Thinking:
    """A reply is `open`, the reasoning, `pad`, `close`, `gap`, `answer` and the answer."""

    open: str
    close: str
    pad: str = ""
    gap: str = ""
    answer: str = ""


@dataclass(frozen=True)
class Tags:
    """Arguments as a run of tagged keys and values, with strings left unquoted."""

    key_open: str
    key_close: str
    value_open: str
    value_close: str
    end: str


@dataclass(frozen=True)
class Calls:
    """A call is `trigger`, `open`, its body and `close`, and `between` parts it from the next.

    Where there is an `end`, one `trigger` and `begin` lead all of the calls. The blanks are
    those of the template: a grammar writes them, and the parser takes any.
    """

    body: Literal["envelope", "json", "gemma", "harmony"] | Tags
    """An envelope is a JSON object of name and arguments. The others follow the name."""
    trigger: str = ""
    open: str = ""
    name_end: str = ""
    close: str = ""
    between: str = ""
    begin: str = ""
    end: str = ""
    arguments_key: str = "arguments"
    id_tag: str = ""
    single: bool = False
    """The template holds only one call in a message."""


HERMES = Calls("envelope", "<tool_call>", "\n", close="\n</tool_call>", between="\n")
HARMONY = Thinking(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    gap="<|start|>assistant",
    answer="<|channel|>final<|message|>",
)
MISTRAL_THINKING = Thinking("[THINK]", "[/THINK]")
_THINK = Thinking("<think>", "</think>", pad="\n", gap="\n\n")
_QWEN_TAGS = Tags("<parameter=", ">", "\n", "\n</parameter>\n", "</function>")

# Each row starts with what a template must contain. The first row that fits is taken.
_THINKING = [
    (("<|channel|>analysis",), HARMONY),
    (("<|channel>", "<channel|>"), Thinking("<|channel>thought", "<channel|>", pad="\n")),
    (("[THINK]",), MISTRAL_THINKING),
    (("</think>",), _THINK),
    (("<think>",), _THINK),
]
_CALLS = [
    (("<|channel|>commentary", "functions."), Calls("harmony", single=True)),
    (("<|tool_call>call:",), Calls("gemma", "<|tool_call>", "call:", close="<tool_call|>")),
    (
        ("<tool_call>", "<function=", "<parameter="),
        Calls(_QWEN_TAGS, "<tool_call>", "\n<function=", ">\n", "\n</tool_call>", "\n"),
    ),
    (("<tool_call>", "</tool_call>", '"arguments'), HERMES),
    (
        ("[TOOL_CALLS]", "[CALL_ID]"),
        Calls("json", "[TOOL_CALLS]", "", "[ARGS]", id_tag="[CALL_ID]"),
    ),
    (("[TOOL_CALLS]", "[ARGS]"), Calls("json", "[TOOL_CALLS]", "", "[ARGS]")),
    (("[TOOL_CALLS]",), Calls("envelope", "[TOOL_CALLS]", between=", ", begin="[", end="]")),
    (
        ("<|start_header_id|>", '"parameters": '),
        Calls("envelope", between=";", arguments_key="parameters", single=True),
    ),
]


@dataclass(frozen=True)
class Format:
    template: str
    """The metadata key of the template to render."""
    thinking: Thinking | None
    calls: Calls
    native: bool
    """Whether the template lays out tools. If not, they are explained in the messages."""


def choose_format(metadata: Mapping[str, Any], tools: bool, added: Container[str] = ()) -> Format:
    """`added` has the texts of the vocabulary's added tokens."""
    if tools and (special := _format(metadata, f"{TEMPLATE}.tool_use", added)).native:
        return special
    return _format(metadata, TEMPLATE, added)


def _format(metadata: Mapping[str, Any], key: str, added: Container[str]) -> Format:
    source = str(metadata.get(key, ""))
    if "<tool_sep" in source and "<arg_key" in source:
        return _hy3(key, source)
    thinking = next((row for signs, row in _THINKING if all(s in source for s in signs)), None)
    if thinking is None and _THINK.open in added and _THINK.close in added:
        thinking = _THINK
    calls = next((row for signs, row in _CALLS if all(s in source for s in signs)), None)
    if calls is HERMES and "<tool_calls>" in source:  # A list, in tags that only look alike.
        calls = None
    if calls and re.search(r"\btools\b", source) and "tool_calls" in source:
        return Format(key, thinking, calls, native=True)
    return Format(key, thinking, HERMES, native=False)


def _hy3(key: str, source: str) -> Format:
    """Its tags end in a suffix that differs between releases."""
    found = re.search(r"""(?:<tool_sep|HYTK *= *['"])(:\w+)""", source)
    x = found[1] if found else ""
    tags = Tags(
        f"<arg_key{x}>",
        f"</arg_key{x}>\n",
        f"<arg_value{x}>",
        f"</arg_value{x}>\n",
        f"</tool_call{x}>",
    )
    calls = Calls(
        tags,
        f"<tool_calls{x}>",
        f"<tool_call{x}>",
        f"<tool_sep{x}>\n",
        between="\n",
        begin="\n",
        end=f"\n</tool_calls{x}>",
    )
    return Format(key, Thinking(f"<think{x}>", f"</think{x}>"), calls, native=True)
