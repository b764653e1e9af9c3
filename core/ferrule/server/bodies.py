"""Reads a request's JSON within limits, and has the fields that all ways to generate share."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from ferrule.server.refusals import Refusal

MAX_BODY = 16 << 20
MAX_STOPS = 64

Count = Annotated[int, Field(ge=-1, lt=2**63)]
"""-1 leaves it to the server."""
Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS)]


class Body(BaseModel):
    """Unknown fields are skipped, since clients send many that mean nothing to a local model."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


B = TypeVar("B", bound=Body)


async def read(request: Request, kind: type[B]) -> B:
    too_large = Refusal(413, f"The body is over {MAX_BODY:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > MAX_BODY:
            raise too_large
    try:
        return await run_in_threadpool(kind.model_validate_json, data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        # Of a union's branches, the one that got furthest is the one that was meant.
        found = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
    if found["type"] == "json_invalid" and "recursion limit" in found["msg"]:
        raise Refusal(413, "The body is nested more than 200 levels deep.")
    field = ".".join(str(part) for part in found["loc"] if "[" not in str(part))
    raise Refusal(400, f"{field or 'The body'}: {found['msg']}.", field.partition(".")[0] or None)


class Sampling(Body):
    stream: bool | None = None
    sse_ping_interval: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    max_tokens: Count | None = Field(
        None,
        validation_alias=AliasChoices(
            "max_completion_tokens", "max_output_tokens", "max_tokens", "n_predict"
        ),
    )
    stop: Stop | Stops | None = Field(None, validation_alias=AliasChoices("stop", "stop_sequences"))
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: Count | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[int, float] | list[tuple[int, float | Literal[False]]] | None = None
    grammar: str | None = None
    json_schema: dict[str, Any] | None = None
    reasoning_budget_tokens: Count | None = Field(
        None, validation_alias=AliasChoices("reasoning_budget_tokens", "thinking_budget_tokens")
    )
    reasoning_budget_message: str | None = None
    cache_prompt: bool | None = None
    id_slot: int | None = None
    # What Ferrule lacks is accepted only where it would change nothing.
    n: Literal[1] | None = None
    mirostat: Literal[0] | None = None
    typical_p: Annotated[float, Field(ge=1)] | None = None
    dry_multiplier: Annotated[float, Field(le=0)] | None = None
    xtc_probability: Annotated[float, Field(le=0)] | None = None
    dynatemp_range: Annotated[float, Field(le=0)] | None = None
    top_n_sigma: Annotated[float, Field(le=0)] | None = None
    lora: Annotated[list[Any], Field(max_length=0)] | None = None

    def options(self) -> dict[str, Any]:
        """The generation options that it sets. None leaves one to the server."""
        options = {name: getattr(self, name) for name in _AS_THEY_ARE}
        if (bias := self.logit_bias) is not None:
            pairs = bias.items() if isinstance(bias, dict) else bias
            options["logit_bias"] = {t: -math.inf if b is False else b for t, b in pairs}
        return options | {
            "max_tokens": _given(self.max_tokens),
            "seed": None if self.seed in (None, -1) else (self.seed or 0) % 2**64,
            "repeat_last_n": 2**32 if self.repeat_last_n == -1 else self.repeat_last_n,
            "reasoning_budget": _given(self.reasoning_budget_tokens),
        }


_AS_THEY_ARE = (
    *("stop", "temperature", "top_k", "top_p", "min_p", "ignore_eos", "json_schema", "grammar"),
    *("repeat_penalty", "presence_penalty", "frequency_penalty", "reasoning_budget_message"),
)


def _given(count: int | None) -> int | None:
    return None if count == -1 else count
