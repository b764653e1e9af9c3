"""Turns texts, conversations and options into requests. All is checked here, so that a stream fails
when it is asked for, and not when it is read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ferrule.engine.loop import Engine
from ferrule.engine.options import GenerationOptions, generation_options
from ferrule.engine.request import Request
from ferrule.errors import InputError, ModelError
from ferrule.text import ChatTemplate, Replies, Tokenizer
from ferrule.weights import Checkpoint

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]

_TEMPLATE = "tokenizer.chat_template"


class Intake:
    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        self._engine = engine
        self._path, self._metadata = checkpoint.path, checkpoint.metadata
        self._tokenizer: Tokenizer | None = None
        try:
            self._tokenizer = Tokenizer(checkpoint.metadata)
        except ModelError as error:  # Token ids need no vocabulary, so only text is refused.
            self._why_no_text = str(error)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ModelError(self._why_no_text)
        return self._tokenizer

    @property
    def template(self) -> str:
        return str(self._metadata.get(_TEMPLATE, ""))

    def use_template(self, source: str) -> None:
        """In place of all of the model's own. It comes before any request."""
        rest = {k: v for k, v in self._metadata.items() if not k.startswith(_TEMPLATE)}
        self._metadata = rest | {_TEMPLATE: source}

    def require_decoder(self) -> None:
        if not self._engine.causal:
            raise ModelError(
                f"{self._path} is an encoder ({self._metadata['general.architecture']}): it scores "
                "no next token. Use embed()."
            )

    def options(self, given: Mapping[str, Any]) -> GenerationOptions:
        engine, tokenizer = self._engine, self._tokenizer
        options = generation_options(
            given, engine.options.advanced_sampling_mode, engine.vocabulary
        )
        engine.check()
        self.require_decoder()
        engine.roster.conditions(options.lora)
        engine.check_ids(options.logit_bias or (), "logit_bias")
        if tokenizer and tokenizer.suppressed:
            banned = {token: -np.inf for token in tokenizer.suppressed if token < engine.vocabulary}
            options = replace(options, logit_bias={**banned, **(options.logit_bias or {})})
        return options

    def chat_prompt(
        self, messages: Messages, variables: object, tools: object, capped: bool = True
    ) -> list[int]:
        """If `capped`, it gives up early on one that is far beyond the context."""
        if not isinstance(variables := {} if variables is None else variables, Mapping):
            raise InputError(f"template_variables must be a mapping, not {variables!r:.80}.")
        for name in variables:
            if not isinstance(name, str) or name in ("messages", "tools"):
                raise InputError(f"template_variables cannot have the name {name!r:.80}.")
        template = self._template if capped else self._uncapped_template
        return template.encode(messages, **variables, tools=tools)

    def encoded(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt, context=self._engine.context)
        return self._engine.check_prompt(prompt)

    def request(self, prompt: Prompt, options: GenerationOptions, chat: bool = False) -> Request:
        ids, textual = self.encoded(prompt), self._tokenizer or options.stop or options.constrains
        reply = self._replies.start(ids, options, chat) if textual else None
        conditions = self._engine.roster.conditions(options.lora)
        return Request(ids, options, reply, self._engine.context, conditions)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._metadata, self.tokenizer, self._engine.context)

    @cached_property
    def _uncapped_template(self) -> ChatTemplate:
        return ChatTemplate(self._metadata, self.tokenizer)

    @cached_property
    def _replies(self) -> Replies:
        return Replies(self._metadata, self.tokenizer, self._engine.vocabulary)
