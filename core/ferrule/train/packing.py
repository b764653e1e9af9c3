"""Lays examples end to end in micro-batches, as the inputs of a training graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ferrule.errors import InputError
from ferrule.ir import Array
from ferrule.train.example import Example

MAX_SEQUENCES = 32
"""In a micro-batch. A recurrent layer has a state for each."""
HEAD_ROWS = 128
"""The tokens whose logits exist at one time."""


def micro_batches(examples: Iterable[Example], limit: int) -> Iterator[dict[str, Array]]:
    """Work follows the real length, so a micro-batch need not be full."""
    packed: list[Example] = []
    used = 0
    for example in examples:
        if (length := len(example.tokens) - 1) > limit:
            raise InputError(f"An example runs {length:,} tokens, and micro_batch is {limit:,}.")
        if used + length > limit or len(packed) == MAX_SEQUENCES:
            yield _inputs(packed, limit)
            packed, used = [], 0
        packed.append(example)
        used += length
    if packed:
        yield _inputs(packed, limit)


def _inputs(examples: Sequence[Example], limit: int) -> dict[str, Array]:
    lengths = [len(example.tokens) - 1 for example in examples]
    following = np.concatenate([example.tokens[1:] for example in examples])
    scored = np.concatenate([example.scored[1:] for example in examples])
    inputs = {
        "tokens": np.concatenate([example.tokens[:-1] for example in examples]),
        "positions": np.concatenate([np.arange(length) for length in lengths]),
        "rows": np.arange(sum(lengths)),
        "runs": np.repeat(np.arange(len(lengths)), lengths),
        "slots": np.arange(len(lengths)),
        "scored": scored,
    }
    picks = np.flatnonzero(scored)
    for start in range(0, limit, HEAD_ROWS):
        inputs[f"picks.{start}"] = own = picks[start : start + HEAD_ROWS]
        inputs[f"following.{start}"] = following[own]
    return {name: np.ascontiguousarray(values, np.int32) for name, values in inputs.items()}
