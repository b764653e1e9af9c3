"""Reads the JSON and text files of a Hugging Face folder, with errors that name file and key."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.errors import ModelError
from ferrule.weights.mapping import reading


@dataclass(frozen=True)
class Settings:
    """A JSON object. A key that is null counts as absent."""

    path: Path
    values: Mapping[str, Any]

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value < 1 << 31:
            raise self.invalid(key, "a positive integer" if least else "a count")
        return value

    def real(self, key: str, default: float | None = None) -> float:
        """Rounded to float32, as a GGUF would store it."""
        value = self.get(key, default)
        if type(value) not in (int, float) or not 1e-37 < value < 1e38:
            raise self.invalid(key, "a positive number")
        return float(np.float32(value))

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self.get(key, default)) not in (False, True):
            raise self.invalid(key, "true or false, without quotes")
        return bool(value)

    def section(self, key: str) -> Settings:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, "an object")
        return Settings(self.path, value)

    def updated(self, changes: Mapping[str, Any]) -> Settings:
        return Settings(self.path, {**self.values, **changes})

    def invalid(self, key: str, wanted: str) -> ModelError:
        found = "missing" if self.get(key) is None else f"{self.get(key)!r:.80}"
        return ModelError(f"{self.path}: {key} must be {wanted}, but is {found}.")

    def unsupported(self, key: str, advice: str) -> ModelError:
        return ModelError(f"{self.path}: {key} {self.get(key)!r:.80} is not supported. {advice}")


def read_settings(path: Path) -> Settings:
    """A file that does not exist has no keys."""
    if not isinstance(values := read_json(path, {}), dict):
        raise ModelError(f"{path} does not hold a JSON object. Fetch it again.")
    return Settings(path, values)


def read_json(path: Path, absent: object) -> Any:
    with reading(path):
        try:
            return json.loads(path.read_bytes())
        except FileNotFoundError:
            return absent
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path} is not valid JSON: {error}. Fetch it again.") from error


def read_text(path: Path) -> str:
    try:
        with reading(path):
            return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 text: {error}.") from error
