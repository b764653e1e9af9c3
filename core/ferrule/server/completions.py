"""Continuing a prompt with no template: OpenAI's completions, and llama-server's own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from ferrule.engine.intake import Prompt
from ferrule.engine.results import Piece, Result
from ferrule.server.bodies import Many, Sampling
from ferrule.server.events import Event
from ferrule.server.metrics import timings
from ferrule.server.openai_chat import Completion, StreamOptions, accounts, finite
from ferrule.server.service import Service


class PromptBody(Sampling):
    prompt: str | Many[int] | tuple[str] | tuple[Many[int]]
    """One prompt, which some clients put in a list."""

    def only_prompt(self) -> Prompt:
        return self.prompt[0] if isinstance(self.prompt, tuple) else self.prompt


class TextBody(PromptBody):
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    stream_options: StreamOptions | None = None
    echo: Literal[False] | None = None
    suffix: Literal[""] | None = None
    best_of: Literal[1] | None = None

    def options(self) -> dict[str, Any]:
        return super().options() | {"logprobs": self.logprobs}


class TextDialect(Completion):
    def __init__(self, service: Service, body: TextBody) -> None:
        super().__init__(service, "cmpl", body.stream_options)
        self._scores = body.logprobs is not None

    def whole(self, result: Result) -> dict[str, Any]:
        return self._part(result, result.finish_reason) | accounts(result)

    def opening(self, prompt_tokens: int, cached_tokens: int | None) -> Iterable[Event]:
        return ()

    def events(self, piece: Piece) -> Iterable[Event]:
        if result := piece.result:
            return self.closing(self._part(piece, result.finish_reason), result)
        return [self._part(piece, None)]

    def _part(self, part: Piece | Result, reason: str | None) -> dict[str, Any]:
        def text(token: int) -> str:
            return self.service.spelling(token).decode(errors="backslashreplace")

        logprobs = {
            "tokens": [text(entry.token) for entry in part.logprobs],
            "token_logprobs": [finite(entry.logprob) for entry in part.logprobs],
            "top_logprobs": [{text(t): finite(x) for t, x in e.top.items()} for e in part.logprobs],
        }
        choice = {"text": part.text, "logprobs": logprobs if self._scores else None}
        return self.envelope("text_completion", choice | {"finish_reason": reason})


class NativeBody(PromptBody):
    return_tokens: bool | None = None


class NativeDialect:
    def __init__(self, service: Service, body: NativeBody) -> None:
        self._service = service
        self._body = body

    def whole(self, result: Result) -> dict[str, Any]:
        tokens = result.tokens if self._body.return_tokens else []
        return {"content": result.text, "tokens": tokens} | self._ending(result)

    def opening(self, prompt_tokens: int, cached_tokens: int | None) -> Iterable[Event]:
        return ()

    def events(self, piece: Piece) -> Iterator[Event]:
        ending = self._ending(piece.result) if piece.result else {"stop": False}
        yield {"content": piece.text, "tokens": piece.tokens} | ending

    def _ending(self, result: Result) -> dict[str, Any]:
        word, stats = self._service.stop_word(result, self._body.options()), result.stats
        return {
            "stop": True,
            "stop_type": "word" if word else "limit" if result.finish_reason == "length" else "eos",
            "stopping_word": word or "",
            "model": self._service.settings.alias,
            "tokens_predicted": len(result.tokens),
            "tokens_evaluated": stats.prompt_tokens,
            "tokens_cached": stats.cached_tokens,
            "truncated": False,
            "timings": timings(result),
        }
