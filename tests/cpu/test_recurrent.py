"""The convolution and both forms of the delta net, against the ops' references."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ferrule import ir
from ferrule.conformance.draws import normal
from ferrule.errors import InputError
from tests.cpu.bits import assert_same_bits

TOKENS, RUNS, SLOTS, HEADS = ir.Dim("tokens", 32), ir.Dim("runs", 32), 8, 3
STEPS = [
    # For each run: its first position, its length, its source and its target.
    [(0, 9, 7, 0), (0, 1, 7, 1), (0, 4, 2, 2)],
    [(9, 1, 0, 3), (10, 1, 3, 4), (11, 5, 4, 5), (1, 2, 1, 1)],  # Snapshots.
    [(10, 8, 3, 6), (0, 2, 5, 5), (4, 1, 2, 2)],  # From a snapshot, and anew over an old state.
]


def batch_of(runs):
    starts, lengths, sources, targets = zip(*runs, strict=True)
    return {
        "runs": np.repeat(np.arange(len(runs)), lengths),
        "positions": np.concatenate(
            [np.arange(n) + at for at, n in zip(starts, lengths, strict=True)]
        ),
        "sources": sources,
        "targets": targets,
    }


class Recurrent:
    """An op over a pool. `each` has the shape of a token's row of each input."""

    def __init__(self, op, state, each, fixed, **attrs):
        self.op, self.state, self.each, self.fixed, self.attrs = op, state, each, fixed, attrs
        lengths = {"runs": TOKENS, "positions": TOKENS, "sources": RUNS, "targets": RUNS}
        inputs = [
            ir.state("pool", [SLOTS, *state]),
            *(ir.input(name, [dim], ir.I32) for name, dim in lengths.items()),
            *(ir.input(name, [TOKENS, *shape]) for name, shape in each.items()),
            *map(ir.constant, fixed),
        ]
        pool, y = op.apply(inputs, attrs)
        self.graph = ir.Graph({"y": y, "states": ir.gather(pool, inputs[4])}, [pool])

    def draw(self, rng, count):
        return {name: normal(rng, count, *shape) for name, shape in self.each.items()}


def convolution(channels, taps):
    w = normal(np.random.default_rng(1), channels, taps)
    return Recurrent(ir.causal_conv, (taps - 1, channels), {"x": (channels,)}, [w])


def delta(keys, values):
    each = dict.fromkeys("qk", (HEADS, keys)) | {"v": (HEADS, values)}
    each |= dict.fromkeys(("alpha", "beta"), (HEADS,))
    rates = np.float32([-0.01, -1, -200])  # The last forgets so fast that its decay underflows.
    fixed = [rates, np.float32([0.5, -1, 2])]
    return Recurrent(ir.delta_net, (HEADS, keys, values), each, fixed, eps=1e-6)


OPS = {
    "conv-5x2": lambda: convolution(5, 2),
    "conv-531x4": lambda: convolution(531, 4),
    "conv-32x8": lambda: convolution(32, 8),
    "delta-7x5": lambda: delta(7, 5),
    "delta-20x147": lambda: delta(20, 147),
}


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", OPS)
def test_runs_go_on_from_states_and_snapshots(compile, name, deterministic):
    case, rng = OPS[name](), np.random.default_rng(0)
    run = compile(case.graph, threads=3, deterministic=deterministic)
    states = {"pool": np.zeros((SLOTS, *case.state), np.float32)}
    for runs in STEPS:
        batch = {key: np.int32(value) for key, value in batch_of(runs).items()}
        inputs = batch | case.draw(rng, len(batch["runs"]))
        expected = ir.evaluate(case.graph, inputs, states)
        for key, actual in run(**inputs).items():
            np.testing.assert_allclose(actual, expected[key], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["conv-531x4", "delta-20x147"])
def test_when_deterministic_a_sequence_may_be_cut_anywhere(compile, name):
    case = OPS[name]()
    given = case.draw(np.random.default_rng(0), 13)

    def run(chunk, threads):
        compiled, rows = compile(case.graph, threads, deterministic=True), []
        for at in range(0, 13, chunk):
            part = {key: value[at : at + chunk] for key, value in given.items()}
            rows.append(compiled(**batch_of([(at, min(chunk, 13 - at), 0, 0)]), **part)["y"])
        return np.concatenate(rows)

    for chunk, threads in ((2, 2), (5, 3), (13, 1)):
        assert_same_bits(run(chunk, threads), run(1, 1))


@pytest.mark.parametrize("name", ["conv-5x2", "delta-7x5"])
@pytest.mark.parametrize(("source", "target"), [(SLOTS, 1), (1, -1)])
def test_a_slot_out_of_range_is_an_error(compile, name, source, target):
    case = OPS[name]()
    inputs = batch_of([(0, 1, 0, 0), (3, 1, source, target)])
    with pytest.raises(InputError, match=r"state slot \S+ is outside 0 to 7"):
        compile(case.graph)(**inputs, **case.draw(np.random.default_rng(0), 2))


@pytest.mark.parametrize("name", ["conv-32x8", "delta-20x147"])
def test_they_fit_a_small_stack(compile, name):
    case = OPS[name]()
    run = compile(case.graph)
    inputs = batch_of([(0, 9, 0, 0)]) | case.draw(np.random.default_rng(0), 9)
    previous = threading.stack_size(128 << 10)  # The default in musl.
    try:
        with ThreadPoolExecutor(1) as thread:
            assert_same_bits(thread.submit(run, **inputs).result()["y"], run(**inputs)["y"])
    finally:
        threading.stack_size(previous)
