"""Takes a model's steps one at a time."""

import gc
import sys

from ferrule.engine.paged import Chunk, Tokens
from tests.models.tiny import random_ids


def request_for(model, prompt, **options):
    return model._intake.request(prompt, model._intake.options(options))


def decoding(model):
    """A generator of steps, of which the next is the first that decodes."""
    batcher = model._engine.batcher
    request = request_for(model, [1, 2], temperature=0)

    def steps():
        try:
            while not request.over:
                yield model._engine.turns.call(batcher.step)
        finally:
            request.cancelled = True

    batcher.submit([request])
    next(taken := steps())
    return taken


def pools(model):
    return {pages.dim: pages for cache in model._engine.seats.caches for pages in cache.pages}


def held(model, prefixes=False):
    """The pages and states that sequences hold, once all that have ended are swept up."""
    engine = model._engine
    engine.batcher.sweep()
    engine.seats.caches[0].sweep()
    if not prefixes:
        engine.seats.prefixes.clear()
    for pages in pools(model).values():
        assert sorted(pages._free) == [at for at, count in enumerate(pages._holders) if not count]
    return sum(pages.held for pages in pools(model).values())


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
    full = [Tokens(random_ids(context, seed)) for seed in range(sequences)]
    for sequence in full:
        while count := min(context - sequence.cached, chunk):
            runner.run([Chunk(sequence, count, 1)])
    for select in (True, False):
        for tokens, rows in ((1, 1), (2, 1), (2, 2), (17, 1), (17, 2), (17, 17)):
            if tokens <= min(chunk, context):
                full[0].cached = max(context - 17, 0)  # A window cannot go back any further.
                states = full[0].states
                full[0].states = dict.fromkeys([full[0].cached][: len(states)], *states.values())
                runner.run([Chunk(full[0], tokens, rows)], select)
    for sequence in full:
        runner.cache.release(sequence)
