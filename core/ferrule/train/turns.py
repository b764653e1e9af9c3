"""An assistant's turn as a model would meet it: the prompt that `chat` feeds, and the reply.

Rendering a conversation once and masking it is not enough. Templates drop the reasoning of earlier
turns, open or close a thought only in the prompt, and tokens merge across the end of the prompt.
"""

from __future__ import annotations

import os.path
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from ferrule.errors import InputError, ModelError
from ferrule.text import ChatTemplate, Tokenizer
from ferrule.text.documents import dumps
from ferrule.text.formats import TEMPLATE, Thinking, choose_format
from ferrule.text.history import one_call_each
from ferrule.text.messages import Message
from ferrule.train.records import Conversation, is_learned

_PROBE = "7305918246013579"
"""Content that a template leaves as it is, and that shows where it puts a turn's own words."""


class Turn(NamedTuple):
    prompt: list[int]
    reply: list[int]
    """Up to and with the token that ends the turn."""


class Turns:
    def __init__(
        self, metadata: Mapping[str, Any], tokenizer: Tokenizer, context: int, now: datetime
    ) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(metadata, tokenizer, context, now)
        self._templated = bool(str(metadata.get(TEMPLATE, "")).strip())
        self._formats = [choose_format(metadata, tools, tokenizer.added) for tools in (False, True)]
        self._ends = {t for t, token in tokenizer.markers.items() if token in tokenizer.end_tokens}

    def histories(self, conversation: Conversation) -> list[Conversation]:
        """The conversation as far as each turn that is learned."""
        messages, form = conversation.messages, self._formats[bool(conversation.variables["tools"])]
        if form.native and form.calls.single:
            messages = list(one_call_each(messages))
        return [
            conversation._replace(messages=messages[: index + 1])
            for index, message in enumerate(messages)
            if index and is_learned(message)
        ]

    def last(self, conversation: Conversation) -> Turn:
        *before, turn = conversation.messages
        if self._templated:
            prompt = self._template.render(before, **conversation.variables)
            reply = self._reply(prompt, before, turn, conversation.variables)
        elif conversation.pair and not any(conversation.variables.values()):
            prompt, reply = before[0]["content"], self._template.quoted(turn["content"])
        else:
            raise InputError(
                'The model has no chat template. Give only "prompt" and "response", or "text".'
            )
        ids = self._template.ids(prompt)
        if not ids:
            raise ModelError("The model's chat template gives an empty prompt.")
        tokens = self._continuation(prompt, ids, reply)
        if self._tokenizer.end_tokens.isdisjoint(tokens[-1:]):
            tokens.append(self._closer(conversation))
        return Turn(ids, tokens)

    def _reply(
        self, prompt: str, before: list[Message], turn: Message, variables: dict[str, Any]
    ) -> str:
        def rendered(last: Message) -> str:
            return self._template.render([*before, last], False, **variables)

        thinking = self._formats[bool(variables["tools"])].thinking
        reasoning, bare = _without_reasoning(turn, thinking)
        whole = rendered(turn)
        close = thinking.close if thinking and prompt.rstrip().endswith(thinking.open) else ""
        if whole.startswith(prompt):
            reply = self._to_end(whole[len(prompt) :])
            if close in reply and self._shows(reply, reasoning) and not self._lost(reply, bare):
                return reply
        # The prompt is not how the template starts a finished turn, or the reasoning is left out.
        whole, probe = rendered(bare), rendered({"role": "assistant", "content": _PROBE})
        lead = prompt if whole.startswith(prompt) else probe.rpartition(_PROBE)[0]
        reply = self._to_end(whole[self._shared(whole, lead) :])
        if lost := self._lost(reply, bare):
            raise InputError(
                f"The model's chat template leaves out the {lost} of an assistant's turn, so it "
                "cannot be learned. Remove it, or give it a turn of its own."
            )
        if close and not reasoning and reply.lstrip().startswith(close):
            return reply
        if thinking and reply.lstrip().startswith((thinking.open, thinking.close)):
            reply = reply.partition(thinking.close)[2].lstrip() or reply
        return self._thought(prompt, reasoning, thinking) + reply

    def _thought(self, prompt: str, reasoning: str, thinking: Thinking | None) -> str:
        """What leads from the prompt to the answer."""
        tail, words = prompt.rstrip(), self._template.quoted(reasoning)
        if thinking and tail.endswith(thinking.open):
            start = thinking.pad if tail == prompt and words else ""
            return start + words + thinking.pad + thinking.close + thinking.gap
        if not reasoning:
            return ""
        if thinking is None:
            raise InputError(
                'The model has no form for reasoning. Remove "reasoning_content", or make it part '
                'of "content".'
            )
        if tail.endswith(thinking.close):
            raise InputError(
                "It has reasoning, and the model's chat template turns reasoning off. Remove it, "
                'or turn it on, as most do with "template_variables": {"enable_thinking": true}.'
            )
        return thinking.open + thinking.pad + words + thinking.pad + thinking.close + thinking.gap

    def _shared(self, whole: str, lead: str) -> int:
        """How much of `lead` starts `whole`, short of a tag that the two only start alike."""
        length = len(os.path.commonprefix([whole, lead]))  # noqa: RUF071 (by character)
        if length == len(lead):
            return length
        tags = (tag for tag in self._tokenizer.added if tag.strip())
        starts = (whole.find(tag, max(0, length - len(tag) + 1), length + len(tag)) for tag in tags)
        return min((start for start in starts if start >= 0), default=length)

    def _to_end(self, text: str) -> str:
        """Generation stops at the first end token, so whatever follows it is never said."""
        markers = self._tokenizer.marker_pattern.finditer(text)
        return next((text[: found.end()] for found in markers if found[0] in self._ends), text)

    def _shows(self, reply: str, words: str) -> bool:
        quoted = self._template.quoted(words).strip()
        return quoted in reply or dumps(quoted)[1:-1] in reply

    def _lost(self, reply: str, turn: Message) -> str | None:
        names = (call["function"]["name"] for call in turn.get("tool_calls", ()))
        if not all(self._shows(reply, name) for name in names):
            return '"tool_calls"'
        return None if self._shows(reply, turn["content"]) else '"content"'

    def _continuation(self, prompt: str, prompt_ids: list[int], reply: str) -> list[int]:
        """Where a token would span the two, the reply is read behind something that none spans.
        On its own it could be given a leading space."""
        for lead in (prompt, "\n", "0"):
            head = prompt_ids if lead is prompt else self._template.ids(lead)
            ids = self._template.ids(lead + reply)
            if ids[: len(head)] == head:
                return ids[len(head) :]
        return self._template.ids(reply)[len(self._template.ids("")) :]

    def _closer(self, conversation: Conversation) -> int:
        """Some templates end a turn only with the marker that starts the next."""
        if self._templated:
            *before, turn = conversation.messages
            follower = {"role": "tool" if "tool_calls" in turn else "user", "content": _PROBE}
            text = self._template.render([*before, turn, follower], **conversation.variables)
            markers = self._tokenizer.marker_pattern.findall(text.rpartition(_PROBE)[0])
            for marker in filter(self._ends.__contains__, markers[-1:]):
                return self._tokenizer.markers[marker]
        if self._tokenizer.eos is None:
            raise ModelError('The model has no token that ends a turn. Train it on "text".')
        return self._tokenizer.eos


def _without_reasoning(turn: Message, thinking: Thinking | None) -> tuple[str, Message]:
    """Its reasoning, which data sets often write into the content, and the rest of the turn."""
    bare = {key: value for key, value in turn.items() if key != "reasoning_content"}
    reasoning, content = turn.get("reasoning_content", ""), turn["content"].lstrip()
    if thinking and not reasoning and content.startswith(thinking.open):
        thought, closed, answer = content.removeprefix(thinking.open).partition(thinking.close)
        if closed:
            return thought.strip(), bare | {"content": answer.lstrip()}
    return reasoning.strip(), bare
