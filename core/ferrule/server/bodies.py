"""Reads a request's JSON within limits, and has the fields that all ways to generate share."""

from __future__ import annotations

import math
import re
from collections.abc import AsyncIterable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from ferrule.server.refusals import Refusal

MAX_BODY = 16 << 20
MAX_BODY_WITH_PICTURES = 32 << 20
MAX_STOPS = 64

_BRANCH = re.compile(r"\[|^(constrained-)?(str|int|float)$")
"""The name that pydantic puts in an error's place for a union's branch."""

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]
"""An error for each item of a long list would take gigabytes."""
Count = Annotated[int, Field(ge=-1, lt=2**63)]
"""-1 leaves it to the server."""
Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Stops = Annotated[Many[Stop], Field(max_length=MAX_STOPS)]
Biases = (
    Annotated[dict[int, float], Field(fail_fast=True)] | Many[tuple[int, float | Literal[False]]]
)


_HALF = rb"\\u[dD][89a-fA-F][0-9a-fA-F]{2}"
_ESCAPES = rb"\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..|(%b)" % _HALF


class Body(BaseModel):
    """Unknown fields are skipped, since clients send many that mean nothing to a local model."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


B = TypeVar("B", bound=BaseModel)


async def read(request: Request, kind: type[B], limit: int = MAX_BODY) -> B:
    too_large = Refusal(413, f"The body is over {limit:,} bytes.")
    data = await gathered(request.headers, request.stream(), limit, too_large)
    return await run_in_threadpool(_parsed, data.removeprefix(b"\xef\xbb\xbf"), kind)


async def gathered(
    headers: Mapping[str, str], parts: AsyncIterable[bytes], limit: int, too_large: Exception
) -> bytearray:
    """A body, which is given up as soon as it says or shows that it is over the limit."""
    if int(headers.get("content-length", 0)) > limit:
        raise too_large
    data = bytearray()
    async for part in parts:
        data += part
        if len(data) > limit:
            raise too_large
    return data


def _whole_characters(data: bytearray) -> bytes | bytearray:
    """JavaScript writes half a surrogate pair where it cut a string within an emoji. An agent
    would send that with every later turn, so it becomes U+FFFD and is not refused."""
    if not re.search(_HALF, data):
        return data
    return re.sub(_ESCAPES, lambda found: rb"\ufffd" if found[1] else found[0], data)


def _parsed(data: bytearray, kind: type[B]) -> B:
    try:
        return kind.model_validate_json(_whole_characters(data))
    except ValidationError as error:
        # Of a union's branches, the one that got furthest is the one that was meant.
        faults = error.errors(include_input=False)
        found = max(faults, key=lambda each: (each["type"] == "too_long", len(each["loc"])))
    if found["type"] == "json_invalid" and "recursion limit" in found["msg"]:
        raise Refusal(413, "The body is nested more than 200 levels deep.")
    field = ".".join(part for part in map(str, found["loc"]) if not _BRANCH.search(part))[:200]
    fault = found["msg"]
    if found["type"] == "union_tag_invalid":
        tag, known = found["ctx"]["tag"], found["ctx"]["expected_tags"]
        fault = f"Ferrule does not take the type {tag!r:.80} here. It takes {known}"
    message = f"{field or 'The body'}: {fault:.400}."
    raise Refusal(400, message, field.partition(".")[0] or None)


class AdapterScale(Body):
    id: int
    scale: float = 0.0


class Adapting(Body):
    lora: Many[AdapterScale] | None = None

    def scales(self) -> dict[int, float] | None:
        """As in llama-server, an empty list leaves them to the server."""
        return {entry.id: entry.scale for entry in self.lora or ()} or None


class Sampling(Adapting):
    stream: bool | None = None
    sse_ping_interval: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    max_completion_tokens: Count | None = None
    max_output_tokens: Count | None = None
    max_tokens: Count | None = None
    n_predict: Count | None = None
    stop: Stop | Stops | None = None
    stop_sequences: Stop | Stops | None = None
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
    logit_bias: Biases | None = None
    grammar: str | None = None
    json_schema: dict[str, Any] | None = None
    reasoning_budget_tokens: Count | None = None
    thinking_budget_tokens: Count | None = None
    reasoning_budget_message: str | None = None
    cache_prompt: bool | None = None
    id_slot: int | None = None
    # What Ferrule lacks is accepted only where it would change nothing.
    n: Literal[1] | None = None
    n_probs: Literal[0] | None = None
    mirostat: Literal[0] | None = None
    typical_p: Annotated[float, Field(ge=1)] | None = None
    dry_multiplier: Annotated[float, Field(le=0)] | None = None
    xtc_probability: Annotated[float, Field(le=0)] | None = None
    dynatemp_range: Annotated[float, Field(le=0)] | None = None
    top_n_sigma: Annotated[float, Field(le=0)] | None = None

    def options(self) -> dict[str, Any]:
        """The generation options that it sets. None leaves one to the server."""
        options = {name: getattr(self, name) for name in _AS_THEY_ARE}
        if (bias := self.logit_bias) is not None:
            pairs = bias.items() if isinstance(bias, dict) else bias
            options["logit_bias"] = {t: -math.inf if b is False else b for t, b in pairs}
        return options | {
            "max_tokens": _given(
                self.max_completion_tokens, self.max_output_tokens, self.max_tokens, self.n_predict
            ),
            "lora": self.scales(),
            "stop": self.stop_sequences if self.stop is None else self.stop,
            "seed": None if self.seed in (None, -1) else (self.seed or 0) % 2**64,
            "repeat_last_n": 2**32 if self.repeat_last_n == -1 else self.repeat_last_n,
            "reasoning_budget": _given(self.reasoning_budget_tokens, self.thinking_budget_tokens),
        }


_AS_THEY_ARE = (
    *("temperature", "top_k", "top_p", "min_p", "ignore_eos", "json_schema", "grammar"),
    *("repeat_penalty", "presence_penalty", "frequency_penalty", "reasoning_budget_message"),
)


def _given(*counts: int | None) -> int | None:
    """Of one count's several names."""
    return next((count for count in counts if count not in (None, -1)), None)
