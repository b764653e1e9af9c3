"""Runs the real engine, notes each draft with the scores behind it, and checks them."""

import contextlib
from dataclasses import dataclass, field

import numpy as np
import pytest

from ferrule import runtime
from ferrule.engine.drafting.drafter import Ask
from tests.drafters import reference
from tests.drafters.files import HEADS, VOCABULARY
from tests.drafters.targets import speculation, target

TOLERANCE = 1e-3
"""As a share of the scores' spread, like that of the architectures."""
SEEDED = {"temperature": 1, "seed": 5, "ignore_eos": True}


@dataclass
class Round:
    ids: list
    tokens: list
    rows: list = field(default_factory=list)
    """Over the whole vocabulary, with -inf for a token that got no score."""


@contextlib.contextmanager
def recorded(steer=None):
    """`steer` takes a sequence with its draft so far, and may name the next token to draft."""
    rounds, extend = {}, Ask.extend

    def noting(ask, logits, ids=None):
        seen = rounds.setdefault(ask, Round([*ask.track.sequence.ids], ask.tokens))
        seen.rows.append(row := np.full(VOCABULARY, -np.inf))
        row[slice(None) if ids is None else ids] = logits
        if steer and (token := steer(seen.ids + seen.tokens)) is not None:
            return extend(ask, np.zeros(1), np.array([token]))
        return extend(ask, logits, ids)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Ask, "extend", noting)
        yield rounds.values()


def load(kind, head=None, backend="cpu", **options):
    drafting = {**speculation(head), "n_max": 3, "back_off": False} if head else {}
    usual = {"kv_type": "f32", "strict": True, "threads": 1, "deterministic": True}
    return runtime.load(target(kind).path, backend, **usual | drafting | options)


def error(found, expected, candidates=False):
    """With `candidates`, a device may have sent back only the best scores of each row."""
    found, scored = np.array(found), np.isfinite(expected)
    if candidates:
        scored = np.isfinite(found)
        assert (found.argmax(1) == expected.argmax(1)).all()
    assert (np.isfinite(found) == scored).all()
    return np.abs(found[scored] - expected[scored]).max() / expected[np.isfinite(expected)].std()


def worst_error(rounds, kind, head, contents=None, candidates=False):
    """Against the reference. `contents` are the head's, if they are not the usual ones."""
    model = target(kind)
    contents = contents or (model.contents if head == "mtp" else HEADS[head])
    scores = reference.mtp if head == "mtp" else getattr(reference, contents.architecture)
    return max(error(x.rows, scores(contents, model, x.ids, x.tokens), candidates) for x in rounds)


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


def mostly_right(*texts):
    """A `steer` that follows these sequences, but for every seventh token or so."""

    def steer(ids):
        text = next((text for text in texts if text[: len(ids)] == ids), [])
        return text[len(ids)] if len(ids) < len(text) and len(ids) % 7 and len(ids) % 11 else None

    return steer
