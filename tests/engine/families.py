"""A tiny model with text for each kind of cache, and drafters that say what a test tells them."""

import contextlib
import functools
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks import synthetic
from ferrule import runtime
from ferrule.engine.drafting.ngram import Lookup
from ferrule.engine.request import Request
from ferrule.weights import open_checkpoint
from tests.models.tiny import VOCABULARY, write_llama

FAMILIES = "attention", "window", "recurrent"
SEEDED = {"seed": 5, "ignore_eos": True, "temperature": 1.5, "min_p": 0}
LETTERS = {**SEEDED, "logit_bias": dict.fromkeys(range(64, 90), 100)}
"""Every token is then one of a to z, and so a piece of a stream."""

_SCRATCH = tempfile.TemporaryDirectory()


@functools.cache
def family(name):
    path = Path(_SCRATCH.name, f"{name}.gguf")
    llama = open_checkpoint(write_llama(path, ("q8_0",)))
    if name == "attention":
        return path
    size = synthetic.SIZES["gemma4-tiny" if name == "window" else "qwen35-tiny"]
    synthetic.write(drawn := path.with_suffix(".drawn"), size, "Q8_0")
    other = open_checkpoint(drawn)
    metadata = {key: None for key in llama.metadata if key.startswith("llama.")}
    metadata |= {k: v for k, v in other.metadata.items() if not k.startswith("tokenizer.")}
    metadata[f"{size.architecture}.context_length"] = 4096
    tensors = dict.fromkeys(llama.tensors)
    for tensor, weight in other.tensors.items():
        rows = VOCABULARY if "token_embd" in tensor or tensor == "output.weight" else None
        if len(weight.shape) == 1:
            tensors[tensor] = weight.values()
        else:
            blocks = np.array(weight.data).reshape(weight.shape[0], -1)[:rows]
            tensors[tensor] = blocks, weight.dtype.gguf_id
    return write_llama(path.with_suffix(".text"), metadata=metadata, tensors=tensors)


def load(name, backend="cpu", **options):
    return runtime.load(family(name), backend, **{"threads": 1, "deterministic": True} | options)


@contextlib.contextmanager
def logits_seen():
    """The bytes of every row that is sampled from, as a set for each history."""
    seen, take = {}, Request._take

    def record(request, logits, *rest):
        seen.setdefault(tuple(request.ids), set()).add(logits.tobytes())
        return take(request, logits, *rest)

    with mock.patch.object(Request, "_take", record):
        yield seen


@contextlib.contextmanager
def steps_of(model):
    """Each step's chunks, as (start, count)."""
    steps, runner = [], model._engine._runner

    def record(chunks, select=False, run=runner.run):
        spans = [(chunk.sequence.cached, chunk.count) for chunk in chunks]
        outputs = run(chunks, select)
        steps.append(spans)
        return outputs

    with mock.patch.object(runner, "run", record):
        yield steps


def scripted(*sequences, wrong_at=None):
    """Makes `speculate="ngram"` draft the rest of whichever sequence it is in, but for one place
    in each draft."""

    def draft(self, asks):
        for ask in asks:
            ids = ask.track.sequence.ids
            whole = next(each for each in sequences if each[: len(ids)] == ids)
            ask.tokens += [
                (token + 1) % 256 if at == wrong_at else token
                for at, token in enumerate(whole[len(ids) :][: ask.length])
            ]

    return mock.patch.object(Lookup, "draft", draft)
