"""Checks the JSON of --ui-config. Its keys and spellings are llama-server's."""

from __future__ import annotations

import json
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    HttpUrl,
    ValidationError,
    model_validator,
)

from ferrule.engine.options import GenerationOptions
from ferrule.errors import InputError

_SAMPLING = {"temperature", "top_k", "top_p", "min_p"}
_PENALTIES = {"repeat_penalty", "presence_penalty", "frequency_penalty"}


def _unquoted(value: object) -> object:
    """llama-server's page keeps flags, numbers, servers and headers as JSON inside a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value  # The field then says what it takes.


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _without_login(url: HttpUrl) -> HttpUrl:
    if url.username or url.password:
        raise ValueError("a login belongs in an Authorization header")
    return url


_QUOTED = BeforeValidator(_unquoted)
_Flag = Annotated[bool, _QUOTED]
_Number = Annotated[float, _QUOTED]
_Count = Annotated[int, Field(ge=-1, lt=2**53), BeforeValidator(_whole), _QUOTED]
"""JavaScript rounds larger ones."""
_HeaderName = Annotated[str, Field(pattern=r"^[-!#$%&'*+.^_`|~0-9A-Za-z]+$")]
_HeaderValue = Annotated[str, Field(pattern=r"^[\t -~]+$")]


class _Section(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: object) -> object:
        if not isinstance(given, dict):
            raise ValueError("it must be a JSON object")
        return {key: value for key, value in given.items() if value not in ("", None)}


class _McpServer(_Section):
    url: Annotated[HttpUrl, AfterValidator(_without_login)]
    name: str = ""
    headers: Annotated[dict[_HeaderName, _HeaderValue], _QUOTED] = {}
    # Accepted and dropped. In particular, only the user can turn a server on.
    enabled: _Flag = Field(False, exclude=True)
    id: str = Field("", exclude=True)
    requestTimeoutSeconds: _Number = Field(0, exclude=True)
    useProxy: Literal[False] = Field(False, exclude=True)


class _Defaults(_Section):
    theme: Literal["system", "light", "dark"] | None = None
    systemMessage: str | None = None
    enableThinking: _Flag | None = None
    showThoughtInProgress: _Flag | None = None
    showMessageStats: _Flag | None = None
    renderUserContentAsMarkdown: _Flag | None = None
    temperature: _Number | None = None
    top_k: _Count | None = None
    top_p: _Number | None = None
    min_p: _Number | None = None
    repeat_penalty: _Number | None = None
    repeat_last_n: _Count | None = None
    presence_penalty: _Number | None = None
    frequency_penalty: _Number | None = None
    max_tokens: _Count | None = None
    reasoning_budget_tokens: _Count | None = None
    seed: _Count | None = None
    mcpServers: Annotated[list[_McpServer], _QUOTED] | None = None
    pasteLongTextToFileLen: _Count = Field(0, exclude=True)  # Pasted text always stays text.


def checked(given: object) -> dict[str, Any]:
    """Only the keys that are set, each in the one form that the page reads."""
    try:
        # By way of JSON, so that a lone surrogate is refused now and not when it is served.
        defaults = _Defaults.model_validate_json(json.dumps(given))
        GenerationOptions(**defaults.model_dump(include=_SAMPLING | _PENALTIES, exclude_none=True))
    except ValidationError as error:
        raise InputError(f"In the UI config, {_fault(error)}.") from None
    except InputError as error:
        raise InputError(f"In the UI config, {error}") from None
    return defaults.model_dump(mode="json", exclude_none=True)


def _fault(error: ValidationError) -> str:
    found = error.errors(include_input=False)[0]
    key = ".".join(str(part) for part in found["loc"] if part != "[key]") or "the top level"
    if found["type"] != "extra_forbidden":
        return f"{key}: {found['msg'].removeprefix('Value error, ')}"
    fields = (_McpServer if len(found["loc"]) > 1 else _Defaults).model_fields
    known = ", ".join(name for name, field in fields.items() if not field.exclude)
    return f"there is no key {key}. The keys are: {known}"
