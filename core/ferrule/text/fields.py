"""Checked reads of the `tokenizer.ggml.*` metadata, which comes from a file and may be anything."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from ferrule.errors import ModelError

T = TypeVar("T")


def malformed(problem: str) -> ModelError:
    return ModelError(
        f"The model's vocabulary is malformed: {problem}. Fetch or convert the model again."
    )


@dataclass(frozen=True)
class Fields:
    metadata: Mapping[str, Any]

    def has(self, name: str) -> bool:
        return f"tokenizer.ggml.{name}" in self.metadata

    def value(self, name: str, default: T) -> T:
        """A scalar of the same type as its default."""
        key = f"tokenizer.ggml.{name}"
        value = self.metadata.get(key, default)
        if not isinstance(value, type(default)):
            raise malformed(f"{key} is {reprlib.repr(value)}, not a {type(default).__name__}")
        return value

    def array(self, name: str, *kinds: type[T], length: int | None = None) -> list[T]:
        key = f"tokenizer.ggml.{name}"
        if key not in self.metadata:
            raise malformed(f"{key} is missing")
        values = self.metadata[key]
        if not isinstance(values, list) or not set(map(type, values)).issubset(kinds):
            raise malformed(f"{key} is not a list of {kinds[0].__name__}")
        if length is not None and len(values) != length:
            raise malformed(f"{key} has {len(values):,} entries for {length:,} tokens")
        return values

    def token(self, name: str, size: int, default: int | None = None) -> int | None:
        """The id under `NAME_token_id`. Converters write "none" as -1, signed or not."""
        key = f"tokenizer.ggml.{name}_token_id"
        token = self.metadata.get(key, default)
        if token is None or token in (-1, 0xFFFFFFFF):
            return None
        if type(token) is not int or not 0 <= token < size:
            raise malformed(f"{key} is {reprlib.repr(token)}, but there are {size:,} tokens")
        return token
