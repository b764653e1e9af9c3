"""Takes a model's steps one at a time."""

import gc
import sys

from ferrule.engine.runner import Chunk, Tokens
from tests.models.tiny import random_ids


def decoding(model):
    """A generator of steps, of which the next is the first that decodes."""
    steps = model._engine._steps(model._requests([[1, 2]], {"temperature": 0}))
    next(steps)
    return steps


def calls_in_a_step(model):
    steps, events = decoding(model), []
    next(steps)
    gc.collect()
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        next(steps)
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


def use_to_the_full(model, sequences=1):
    """Fills that many contexts at once. The plans that a load leaves for later are made in the
    last page of each, where there is least room for them."""
    runner, context, chunk = model._engine._runner, model.info.context, model._engine._chunk
    held = [Tokens(random_ids(context, seed)) for seed in range(sequences)]
    for sequence in held:
        while count := min(context - sequence.cached, chunk):
            runner.step([Chunk(sequence, count, 1)])
    for select in (True, False):
        for tokens, rows in ((1, 1), (2, 1), (2, 2), (17, 1), (17, 2), (17, 17)):
            if tokens <= min(chunk, context):
                held[0].cached = max(context - 17, 0)  # A window cannot go back any further.
                runner.run([Chunk(held[0], tokens, rows)], select)
    for sequence in held:
        runner.release(sequence)
