"""Takes a model's steps one at a time."""

import gc
import sys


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
