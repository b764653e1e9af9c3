"""A run's checkpoint file: a GGUF of the parameters and moments, with the rest as JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from datetime import datetime
from numbers import Real
from pathlib import Path
from typing import Any

from ferrule.errors import InputError, ModelError
from ferrule.ir.weight import Weight
from ferrule.train.results import Step
from ferrule.weights import read_metadata
from ferrule.weights.checkpoint import digest_of
from ferrule.weights.gguf_file import open_gguf
from ferrule.weights.gguf_writer import write_weights

_TYPE, _VERSION = "ferrule-checkpoint", 1
_RESTART = "Start again with overwrite, or choose another out."


@dataclass(frozen=True)
class Snapshot:
    identity: Mapping[str, Any]
    """The model, data and options, as `identity.describe` gives them."""
    started: datetime
    """Templates may write the date, and must go on writing this one."""
    steps: int
    """Of the whole run."""
    history: Sequence[Step]
    state: Mapping[str, Weight]

    @property
    def finished(self) -> bool:
        return len(self.history) == self.steps


def write_snapshot(path: Path, snapshot: Snapshot) -> None:
    state = snapshot.state
    run = json.dumps(
        {
            "identity": snapshot.identity,
            "started": snapshot.started.isoformat(),
            "steps": snapshot.steps,
            "history": [astuple(step) for step in snapshot.history],
        }
    )
    metadata = {
        "general.type": _TYPE,
        "checkpoint.version": _VERSION,
        "checkpoint.run": run,
        "checkpoint.sha256": digest_of(run, state),
    }
    write_weights(path, metadata, state.values())


def read_snapshot(path: Path) -> Snapshot:
    damaged = InputError(f"{path} is damaged, or is no checkpoint of Ferrule's. {_RESTART}")
    try:
        # The version comes first: a later one may have tensors of types that are unknown here.
        metadata = read_metadata(path)
        version, run = metadata.get("checkpoint.version"), metadata.get("checkpoint.run")
        if metadata.get("general.type") != _TYPE or not isinstance(version, int):
            raise damaged
        if version > _VERSION:
            raise InputError(
                f"{path} has format version {version}, and this Ferrule reads up to {_VERSION}. "
                "Upgrade Ferrule to resume it."
            )
        state = open_gguf(path).tensors
    except ModelError as error:
        if isinstance(error.__cause__, OSError):
            raise InputError(str(error)) from None
        raise damaged from error
    if not isinstance(run, str) or metadata.get("checkpoint.sha256") != digest_of(run, state):
        raise damaged
    try:  # Another program may have written it, with a digest that fits.
        return _parsed(json.loads(run), state)
    except (ValueError, RecursionError) as error:
        raise damaged from error


def _parsed(run: object, state: Mapping[str, Weight]) -> Snapshot:
    match run:
        case {
            "identity": {
                "model": str(),
                "model_name": str(),
                "data": str(),
                "options": dict(),
                "shaping": dict(),
            } as identity,
            "started": str(started),
            "steps": int(steps),
            "history": list(rows),
        }:
            history = [_step(number, row) for number, row in enumerate(rows, 1)]
            return Snapshot(dict(identity), datetime.fromisoformat(started), steps, history, state)
    raise ValueError("a field is missing, or of the wrong type")


def _step(number: int, row: Any) -> Step:
    match row:
        case [step, Real(), Real(), Real(), int(), Real() | None] if step == number:
            if all(abs(x or 0) < 1e100 for x in row):  # A run stops at what is not finite.
                return Step(*row)
    raise ValueError(f"step {number} is malformed")
