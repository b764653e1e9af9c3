"""A model as the routes see it, with the server's defaults."""

from __future__ import annotations

import contextlib
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import anyio

from ferrule.engine.intake import Prompt
from ferrule.engine.model import Model
from ferrule.engine.request import Request
from ferrule.engine.results import Result
from ferrule.errors import ContextError, InputError
from ferrule.server import conversations
from ferrule.server.bodies import MAX_BODY, MAX_BODY_WITH_PICTURES
from ferrule.server.fetching import Host
from ferrule.server.metrics import Metrics
from ferrule.server.pictures import Pictures
from ferrule.server.pump import Pump
from ferrule.server.slots import Slots

T = TypeVar("T")

_SHAPES = "json_schema", "grammar"


@dataclass(frozen=True)
class Settings:
    alias: str
    defaults: Mapping[str, Any]
    """Generation options."""
    sse_ping_interval: int
    reasoning: str
    reasoning_format: str
    chat_template: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    slot_save_path: Path | None
    image_hosts: frozenset[Host]


@dataclass(frozen=True)
class Chat:
    messages: Sequence[conversations.Message]
    variables: Mapping[str, Any]

    def require_question(self) -> None:
        if self.messages and self.messages[-1].get("role") == "assistant":
            raise InputError(
                "The last of the messages cannot be the assistant's: Ferrule continues no reply."
            )


class Service:
    pump: Pump
    """There while the event loop runs."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model = model
        self.settings = settings
        self.engine, self.intake = model._engine, model._intake
        self.started = int(time.time())
        self.metrics = Metrics(self.engine, lambda: len(self.pump))
        self.slots = Slots(model, settings.slot_save_path)
        self.scales = self.engine.roster.conditions(None).scales
        """Of the adapters, for a request that gives none."""
        self.sees = "image" in model.info.modalities
        self.max_conversation = MAX_BODY_WITH_PICTURES if self.sees else MAX_BODY
        """The bytes in a body that has messages."""
        self._pictures = Pictures(settings.alias, self.sees, settings.image_hosts)
        self._aside = anyio.CapacityLimiter(2)
        if settings.chat_template is not None:
            self.intake.use_template(settings.chat_template)
        if self.engine.causal:  # Some defaults can be checked only against the model.
            self.intake.options(settings.defaults)

    @contextlib.asynccontextmanager
    async def opened(self, chat: Chat) -> AsyncIterator[Chat]:
        """With its pictures decoded. Every conversation passes here before it is rendered."""
        async with self._pictures.opened(chat.messages) as messages:
            yield Chat(messages, chat.variables)

    def request(self, prompt: Prompt | Chat, given: Mapping[str, Any]) -> Request:
        """Checks all that can be. It may take a while, so not on the event loop."""
        options = {name: value for name, value in given.items() if value is not None}
        shaped = any(name in options for name in _SHAPES)
        defaults = {
            k: v for k, v in self.settings.defaults.items() if not (shaped and k in _SHAPES)
        }
        if options.get("grammar") == "":  # As llama-server's clients say that they want none.
            del options["grammar"]
        parsed = self.intake.options(defaults | {"lora": self.scales} | options)
        if isinstance(prompt, Chat):
            prompt.require_question()
            return self.intake.request(self.render(prompt, parsed.tools), parsed, chat=True)
        return self.intake.request(prompt, parsed)

    def render(self, chat: Chat, tools: object, capped: bool = True) -> list[int]:
        switch = self.settings.reasoning
        variables = {} if switch == "auto" else {"enable_thinking": switch == "on"}
        variables |= {**(self.settings.chat_template_kwargs or {}), **chat.variables}
        messages = conversations.mended(chat.messages)
        try:
            return self.intake.chat_prompt(messages, variables, tools, capped)
        except InputError as error:
            if isinstance(error, ContextError) or all(x["role"] != "system" for x in messages[1:]):
                raise
        messages = conversations.without_later_systems(messages)
        return self.intake.chat_prompt(messages, variables, tools, capped)

    async def aside(self, work: Callable[..., T], *arguments: object) -> T:
        """For work that waits its turn at the engine, and would soon have taken every thread."""
        return await anyio.to_thread.run_sync(work, *arguments, limiter=self._aside)

    def spelling(self, token: int) -> bytes:
        """A marker is spelled out too."""
        return self.intake.tokenizer.shown(token) or self.model.detokenize([token]).encode()

    def stop_word(self, result: Result, given: Mapping[str, Any]) -> str | None:
        """The stop string that ended a reply, if one did. It ends within the last token."""
        stops = self.settings.defaults.get("stop") if given["stop"] is None else given["stop"]
        if not stops or result.finish_reason != "stop":
            return None
        text, last = self.model.detokenize(result.tokens), self.model.detokenize(result.tokens[-1:])
        stops = [stops] if isinstance(stops, str) else stops
        starts = {x: text.find(x, max(len(text) + 1 - len(x) - len(last), 0)) for x in stops}
        return min((x for x in starts if starts[x] >= 0), key=starts.__getitem__, default=None)
