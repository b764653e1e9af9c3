"""A model as the routes see it: the server's defaults, its queue, and its counters."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge

from ferrule.engine.intake import Messages, Prompt
from ferrule.engine.model import Model
from ferrule.engine.request import Request
from ferrule.engine.results import Result
from ferrule.server.pump import Pump
from ferrule.server.refusals import Refusal

_SHAPES = "json_schema", "regex", "grammar"
_COUNTERS = {
    "prompt_tokens": "Prompt tokens computed for finished requests.",
    "prompt_seconds": "Their time, summed over requests.",
    "tokens_predicted": "Tokens generated for finished requests.",
    "tokens_predicted_seconds": "Their time, summed over requests.",
}


@dataclass(frozen=True)
class Settings:
    alias: str
    loopback: bool
    api_keys: tuple[str, ...] = ()
    max_requests: int = 256
    ping_seconds: int = 30
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Generation options."""


@dataclass(frozen=True)
class Chat:
    messages: Messages
    variables: Mapping[str, Any] | None = None


class Service:
    pump: Pump
    """There while the event loop runs."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model = model
        self.settings = settings
        self.engine, self.intake = model._engine, model._intake
        self.started = int(time.time())
        self._admitted = 0
        self.metrics = CollectorRegistry()
        # Dashboards for llama-server know these names.
        self._counters = [
            Counter(f"llamacpp:{name}", text, registry=self.metrics)
            for name, text in _COUNTERS.items()
        ]
        active = self.engine.batcher.active
        for name, text, value in (
            ("processing", "Requests that run.", lambda: len(active)),
            ("deferred", "Requests that wait.", lambda: max(self._admitted - len(active), 0)),
        ):
            Gauge(f"llamacpp:requests_{name}", text, registry=self.metrics).set_function(value)

    @contextlib.contextmanager
    def admission(self) -> Iterator[None]:
        """Held from before a body is read until its answer has been sent."""
        if self._admitted >= (most := self.settings.max_requests):
            raise Refusal(429, f"The server already has {most:,} requests. Try again shortly.")
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    def request(self, prompt: Prompt | Chat, given: Mapping[str, Any]) -> Request:
        """Checks all that can be. It may take a while, so not on the event loop."""
        options = {name: value for name, value in given.items() if value is not None}
        shaped = any(name in options for name in _SHAPES)
        defaults = {
            k: v for k, v in self.settings.defaults.items() if not (shaped and k in _SHAPES)
        }
        parsed = self.intake.options(defaults | options)
        if isinstance(prompt, Chat):
            return self.intake.request(self.render(prompt, parsed.tools), parsed, chat=True)
        return self.intake.request(prompt, parsed)

    def render(self, chat: Chat, tools: object) -> list[int]:
        return self.intake.chat_prompt(chat.messages, chat.variables, tools)

    def spelling(self, token: int) -> bytes:
        """A marker is spelled out too."""
        return self.intake.tokenizer.shown(token) or self.model.detokenize([token]).encode()

    def count(self, result: Result) -> None:
        stats = result.stats
        computed = stats.prompt_tokens - stats.cached_tokens
        amounts = computed, stats.prompt_seconds, len(result.tokens), stats.decode_seconds
        for counter, amount in zip(self._counters, amounts, strict=True):
            counter.inc(amount)

    def stop_word(self, result: Result, given: Mapping[str, Any]) -> str | None:
        """The stop string that ended a reply, if one did. It ends within the last token."""
        stops = self.settings.defaults.get("stop") if given["stop"] is None else given["stop"]
        if not stops or result.finish_reason != "stop":
            return None
        text, last = self.model.detokenize(result.tokens), self.model.detokenize(result.tokens[-1:])
        stops = [stops] if isinstance(stops, str) else stops
        return next((stop for stop in stops if stop in text[1 - len(stop) - len(last) :]), None)


def timings(result: Result) -> dict[str, float]:
    """As llama-server gives them. The first token's time is part of the prompt's."""
    stats, count = result.stats, len(result.tokens)
    computed = stats.prompt_tokens - stats.cached_tokens
    return {
        "cache_n": stats.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": 1e3 * stats.prompt_seconds,
        "prompt_per_second": stats.prompt_seconds and computed / stats.prompt_seconds,
        "predicted_n": count,
        "predicted_ms": 1e3 * stats.decode_seconds,
        "predicted_per_second": stats.decode_seconds and (count - 1) / stats.decode_seconds,
        "draft_n": stats.drafted,
        "draft_n_accepted": stats.accepted,
    }
