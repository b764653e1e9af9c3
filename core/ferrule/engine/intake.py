"""Turns texts, conversations and options into requests. All is checked here, so that a stream fails
when it is asked for, and not when it is read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ferrule.engine.conditions import Conditions
from ferrule.engine.loop import Engine
from ferrule.engine.options import GenerationOptions, Scales, generation_options
from ferrule.engine.pictured import Stretches, stretches_of, with_pictures
from ferrule.engine.projectors import misfit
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
        self._row_token: int | None = None
        """The id that stands at each of a picture's rows."""
        if (gallery := engine.gallery) and gallery.sight and self._tokenizer:
            self._row_token = self._tokenizer.markers.get(gallery.placeholder)
            if self._row_token is None and engine.options.mmproj:
                problem = f"the model has no token {gallery.placeholder}"
                raise misfit(gallery.sight.checkpoint, checkpoint, problem)

    @property
    def sees(self) -> bool:
        return self._row_token is not None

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
        if self._row_token is None:
            return template.encode(messages, **variables, tools=tools)

        from ferrule.engine.showing import pictured_prompt  # Models that read text need none.

        gallery, context = self._engine.gallery, self._engine.context if capped else None
        assert gallery
        rendered, shown = template.illustrated(
            messages, gallery.placeholder, **variables, tools=tools
        )
        if not shown:
            return template.ids(rendered)
        return pictured_prompt(rendered, shown, template, gallery, self._row_token, context)

    def encoded(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt, context=self._engine.context)
        return self.checked(prompt)

    def checked(self, given: object) -> list[int]:
        """A copy of these ids, with any pictures that they carry."""
        ids, pictures = self._engine.check_prompt(given), stretches_of(given)
        if pictures or self._row_token is not None:
            self._check_pictures(ids, pictures)
        return with_pictures(ids, pictures)

    def conditions(self, ids: list[int], lora: Scales | None) -> Conditions:
        return self._engine.roster.conditions(lora).showing(stretches_of(ids))

    def _check_pictures(self, ids: list[int], pictures: Stretches) -> None:
        token, gallery = self._row_token, self._engine.gallery
        for stretch in pictures.each:
            if not gallery or stretch.encoding.owner != gallery.mark:
                raise InputError("The ids carry a picture of another loaded model. Use chat().")
            if ids[stretch.start : stretch.stop] != [token] * stretch.shape.count:
                raise InputError("The ids were changed before the end of a picture. Use chat().")
        empty = np.array(ids) == token
        for stretch in pictures.each:
            empty[stretch.start : stretch.stop] = False
        if (empty[1:] & empty[:-1]).any():
            raise InputError(
                "The prompt has the places of a picture, and not the picture. Only a result's "
                "prompt carries pictures: itself, its copy(), or at the start of a sum."
            )

    def request(self, prompt: Prompt, options: GenerationOptions, chat: bool = False) -> Request:
        ids, textual = self.encoded(prompt), self._tokenizer or options.stop or options.constrains
        reply = self._replies.start(ids, options, chat) if textual else None
        return Request(
            ids, options, reply, self._engine.context, self.conditions(ids, options.lora)
        )

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._metadata, self.tokenizer, self._engine.context)

    @cached_property
    def _uncapped_template(self) -> ChatTemplate:
        return ChatTemplate(self._metadata, self.tokenizer)

    @cached_property
    def _replies(self) -> Replies:
        return Replies(self._metadata, self.tokenizer, self._engine.vocabulary)
