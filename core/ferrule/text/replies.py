"""Starts a model's replies: picks their format, and compiles what they must follow."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from ferrule.errors import InputError
from ferrule.text.budget import Budget
from ferrule.text.formats import GEMMA_QUOTE, Format, Thinking, choose_format
from ferrule.text.grammar.guide import Guide, Stage
from ferrule.text.grammar.matcher import Compiler
from ferrule.text.grammar.stages import answer_stage, calls_stage, reply_stages
from ferrule.text.options import ReplyOptions
from ferrule.text.parsing.calls import CallReader
from ferrule.text.parsing.parser import Opening, Parser
from ferrule.text.parsing.parts import Parts
from ferrule.text.parsing.scanner import Scanner
from ferrule.text.reply import Reply, ShapedReply
from ferrule.text.spelling import Spelling
from ferrule.text.tokenizer import Tokenizer
from ferrule.text.tools import call_ids, callable_tools

_TAIL = 64
"""Enough tokens for a tag and the blanks after it, even by the byte."""


class Replies:
    """One for a model, whose logits are `vocabulary` wide. Threads may share it."""

    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._formats = [choose_format(metadata, tools, tokenizer.added) for tools in (False, True)]
        syntax = _strings(tuple(map(dataclasses.astuple, self._formats)))
        self._spelling = Spelling(tokenizer, vocabulary, [*syntax, GEMMA_QUOTE, "<|constrain|>"])
        self._compiler = Compiler(self._spelling)

    def start(self, prompt: list[int], options: ReplyOptions, chat: bool) -> Reply:
        """Without `chat`, all that is generated is the reply's text."""
        if options.tools and not chat:
            raise InputError("tools need the model's chat template. Use chat(), not generate().")
        form = self._formats[bool(options.tools)]
        ends = frozenset() if options.ignore_eos else self._tokenizer.end_tokens
        stops = options.stop or ()
        answer = answer_stage(self._compiler, options)
        limited = options.reasoning_budget is not None
        thinking = form.thinking if chat or (limited and not answer) else None
        if not (thinking or answer or options.tools):
            return Reply(self._tokenizer.shown, ends, stops)

        tools = callable_tools(options.tools or (), options.tool_choice)
        required = options.tool_choice not in (None, "auto", "none")
        strict = any(tool["function"].get("strict") for tool in options.tools or ())
        calls = quoted = None
        if tools and (required or strict or answer):
            # Made to call, a model that never learned how to stop would repeat itself.
            once = required and not (form.native and options.tool_choice == "required")
            parallel = options.parallel_tool_calls and not once
            calls, quoted = calls_stage(self._compiler, form.calls, tools, parallel)
        exact = bool(required or answer)
        opening = self._opening(prompt, thinking, chat)
        scored = [token for token in ends if token < self._vocabulary]

        def guide(stages: list[Stage]) -> Guide:
            return Guide(stages, self._vocabulary, scored)

        def guide_call(text: str) -> Guide | None:
            assert calls
            begun = guide([calls])
            return begun if begun.consume(self._spelling.spell(text)) else None

        first = (None if required else answer, calls if exact else None)
        stages = reply_stages(self._compiler, thinking, opening, *first)
        scanner, single = Scanner(), not (options.parallel_tool_calls or calls)
        parts = Parts(stops if chat else (), call_ids(prompt) if tools else None, single)
        reader = CallReader(scanner, parts, form.calls, tools, quoted) if tools else None
        return ShapedReply(
            self._spelling.piece,
            scored,
            () if chat else stops,
            self._vocabulary,
            Parser(scanner, parts, thinking, opening, reader, exact),
            raw=not chat,
            budget=self._budget(options, thinking, answer_next=not (exact or tools)),
            guide=guide(stages) if exact else None,
            banned=self._trigger(form) if options.tools and not tools else None,
            guide_call=guide_call if calls and not exact else None,
        )

    def _opening(self, prompt: list[int], thinking: Thinking | None, chat: bool) -> Opening:
        if thinking is None:
            return "fresh"
        ids = prompt[-_TAIL:] if chat else self._last_turn(prompt)
        tail = self._tokenizer.decode(t for t in ids if t < self._tokenizer.size).rstrip()
        # In a chat only the template's own last words count: a message may quote a tag.
        within = not chat and tail.rfind(thinking.open) > tail.rfind(thinking.close)
        if within or tail.endswith(thinking.open):
            return "open"
        return "closed" if tail.endswith(thinking.close) else "fresh"

    def _last_turn(self, prompt: list[int]) -> list[int]:
        ends = [at for at, token in enumerate(prompt) if token in self._tokenizer.end_tokens]
        return prompt[max(ends, default=0) :]

    def _budget(
        self, options: ReplyOptions, thinking: Thinking | None, answer_next: bool
    ) -> Budget | None:
        if thinking is None or options.reasoning_budget is None:
            return None
        message = options.reasoning_budget_message or ""
        if thinking.close in message:
            raise InputError(
                f"reasoning_budget_message must not have {thinking.close}, which is put after it."
            )
        close = self._spelling.spell(thinking.close + thinking.gap + thinking.answer * answer_next)
        plain = self._spelling.spell_plain
        closing, again = plain(message + thinking.pad) + close, plain(thinking.pad) + close
        return Budget(options.reasoning_budget, closing, again)

    def _trigger(self, form: Format) -> int | None:
        token = self._tokenizer.added.get(form.calls.trigger)
        return token if token is not None and token < self._vocabulary else None


def _strings(fields: tuple[Any, ...]) -> Iterator[str]:
    for field in fields:
        if isinstance(field, tuple):
            yield from _strings(field)
        elif isinstance(field, str):
            yield field
