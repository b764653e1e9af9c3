"""Turns records into examples, and holds some of them out."""

from __future__ import annotations

import hashlib
import itertools
import os.path
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from ferrule.errors import ContextError, InputError, located
from ferrule.text import Tokenizer
from ferrule.train.example import Example
from ferrule.train.options import TrainingOptions
from ferrule.train.records import Conversation, Record
from ferrule.train.schedule import shuffled
from ferrule.train.turns import Turn, Turns

_CONTEXT = 2048
_MICRO_BATCH = 512
"""Short examples are packed up to here, which is enough to keep a device's products busy."""
_VAL_SHARE, _VAL_FROM, _VAL_MOST = 0.05, 200, 256
"""By default a small set is all trained on: it may state each thing only once."""


class Dataset(NamedTuple):
    training: list[Example]
    validation: list[Example]

    def digest(self) -> str:
        digest = hashlib.sha256()
        for examples in self:
            digest.update(repr([len(example.tokens) for example in examples]).encode())
            for example in examples:
                digest.update(example.tokens.tobytes() + example.scored.tobytes())
        return digest.hexdigest()

    def micro_batch(self, options: TrainingOptions) -> int:
        longest = max(len(example.tokens) - 1 for examples in self for example in examples)
        lengths = sorted(len(example.tokens) - 1 for example in self.training)
        fullest = sum(lengths[-options.batch_size :])
        return options.micro_batch or max(longest, min(_MICRO_BATCH, fullest))


def make_dataset(
    records: Sequence[Record], metadata: Mapping[str, Any], options: TrainingOptions, now: datetime
) -> Dataset:
    encoder = _Encoder(metadata, options, now)
    groups: list[list[Example]] = []
    for where, content in records:
        with located(where):
            if isinstance(content, str):
                groups += ([window] for window in encoder.windows(content))
            else:
                groups.append(encoder.conversation(content))
    # The examples of one conversation repeat each other's turns, so they stay on one side.
    held = set(shuffled(len(groups), options.seed, 0)[: _held_out(len(groups), options.val_split)])
    return Dataset(
        [example for at, group in enumerate(groups) if at not in held for example in group],
        [example for at in sorted(held) for example in groups[at]],
    )


def _held_out(count: int, share: float | None) -> int:
    if share is None:
        return min(_VAL_MOST, round(count * _VAL_SHARE)) if count >= _VAL_FROM else 0
    if share and count == 1:
        raise InputError("val_split would hold out the only example. Add more, or leave it out.")
    return min(count - 1, max(1, round(count * share))) if share else 0


class _Encoder:
    def __init__(
        self, metadata: Mapping[str, Any], options: TrainingOptions, now: datetime
    ) -> None:
        self._options = options
        self._tokenizer = Tokenizer(metadata)
        trained = metadata.get(f"{metadata.get('general.architecture')}.context_length")
        usual = min(_CONTEXT, trained) if isinstance(trained, int) and trained > 3 else _CONTEXT
        self._context = options.context or usual
        self._turns = Turns(metadata, self._tokenizer, self._context, now)

    def windows(self, text: str) -> Iterator[Example]:
        """Each starts as a prompt does, then repeats one token, so that all are scored once."""
        tokenizer = self._tokenizer
        ids = tokenizer.encode(text)
        ended = not tokenizer.end_tokens.isdisjoint(tokenizer.encode(text[-256:].rstrip())[-1:])
        if tokenizer.eos is not None and not ended:
            ids.append(tokenizer.eos)
        if len(ids) < 2:
            raise InputError("Its text is under two tokens, so there is nothing to predict.")
        start = 1
        while start < len(ids):
            lead = tokenizer.with_bos(ids[start - 1 : start])
            own = ids[start : start + self._context - len(lead)]
            self._check_micro_batch(len(lead + own), "set context, the size of a text's windows,")
            yield _example(lead + own, [False] * len(lead) + [True] * len(own))
            start += len(own)

    def conversation(self, conversation: Conversation) -> list[Example]:
        """One example, and another wherever the template rewrites the turns before."""
        *earlier, whole = self._turns.histories(conversation)
        last = self._turn(whole)  # First, so that one that is too long is refused with its length.
        examples: list[Example] = []
        tokens: list[int] = []
        scored: list[bool] = []
        for prompt, reply in itertools.chain(map(self._turn, earlier), [last]):
            shared = len(os.path.commonprefix([tokens, prompt]))  # noqa: RUF071 (of lists)
            if shared < len(tokens):
                examples.append(_example(tokens, scored))
                scored = [False] * shared
            scored += [self._options.train_on_prompt] * (len(prompt) - shared)
            scored += [True] * len(reply)
            tokens = prompt + reply
        return [*examples, _example(tokens, scored)]

    def _turn(self, history: Conversation) -> Turn:
        turn = self._turns.last(history)
        if (length := len(turn.prompt) + len(turn.reply)) > self._context:
            raise ContextError(
                f"It has {length:,} tokens, and context is {self._context:,}. A conversation is "
                f"never cut: shorten it, or set context to {length} or more.",
                length,
                self._context,
            )
        self._check_micro_batch(length, "shorten the examples")
        return turn

    def _check_micro_batch(self, length: int, cure: str) -> None:
        if (most := self._options.micro_batch) and length - 1 > most:
            raise ContextError(
                f"It runs {length - 1:,} tokens at once, and micro_batch is {most:,}. Raise that, "
                f"leave it out, or {cure} to {most + 1} tokens or fewer.",
                length - 1,
                most,
            )


def _example(tokens: list[int], scored: list[bool]) -> Example:
    return Example(np.array(tokens, np.int32), np.array([False, *scored[1:]]))
