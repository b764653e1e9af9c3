"""An executable is replayed: with other buffers and lengths, among others, and without waiting."""

from __future__ import annotations

import contextlib
import math

import numpy as np

from ferrule import ir
from ferrule.conformance.case import expect
from ferrule.conformance.rig import Compiled, Rig, as_bytes, read
from ferrule.conformance.target import Target
from ferrule.conformance.trial import compare
from ferrule.errors import InputError
from ferrule.ir import Array, Graph
from ferrule.plugin import Profiled

_TOKENS, _ROWS = ir.Dim("tokens", 300), ir.Dim("rows", 1 << 26)
_WIDTH = 5


class _Tally:
    """A state that each run adds rows to, and a copy on the host of what it must hold. The values
    are small integers, so every result is exact."""

    def __init__(self, target: Target, rows: int = 8) -> None:
        self.rig = Rig(target)
        self.expected = np.zeros((0, _WIDTH), np.float32)
        self.program = self.compile(_TOKENS)
        self.grow(rows)

    def compile(self, tokens: ir.Dim) -> Compiled:
        pool = ir.state("tally", (_ROWS, _WIDTH))
        at, x = ir.input("at", [tokens], ir.I32), ir.input("x", (tokens, _WIDTH))
        total = ir.gather(pool, at) + x * ir.constant(np.arange(1.0, _WIDTH + 1))
        return self.rig.compile(Graph({"total": total}, [ir.scatter(pool, at, total)]))

    def grow(self, rows: int) -> None:
        kept = self.rig.read_pool("tally") if len(self.expected) else np.empty(0, np.uint8)
        self.expected = np.pad(self.expected, ((0, rows - len(self.expected)), (0, 0)))
        self.rig.replace_pool("tally", np.pad(kept, (0, self.expected.nbytes - len(kept))))
        self.rig.pool_extents[_ROWS.name] = rows

    def adding(self, *rows: int) -> dict[str, Array]:
        """The inputs of a run that adds to these rows."""
        at = np.array(rows, np.int32)
        x = (self.expected[at] + at[:, None]) % 7 + 1
        self.expected[at] += x * np.arange(1, _WIDTH + 1)
        return {"at": at, "x": x.astype(np.float32)}

    def add(self, *rows: int, program: Compiled | None = None) -> None:
        inputs = self.adding(*rows)
        total = self.rig.run(program or self.program, inputs)["total"]
        compare(f"The sum for {len(rows)} rows", total, self.expected[inputs["at"]])
        self.check()

    def check(self) -> None:
        held = ir.F32.decode(self.rig.read_pool("tally"), self.expected.shape)
        compare("The state", held, self.expected)


def keeps_state(target: Target) -> None:
    tally = _Tally(target)
    for rows in ((0, 7), (7, 3), (3, 0), (7, 3)):
        tally.add(*rows)


def changing_extents(target: Target) -> None:
    tally = _Tally(target, 300)
    for count in (0, 3, 300, 1, 0, 65, 3):
        tally.add(*range(count))


def two_extents(target: Target) -> None:
    """Each changes while the other stays."""
    x, at = ir.input("x", (_TOKENS, 3)), ir.input("at", [ir.Dim("wanted", 4)], ir.I32)
    rig = Rig(target)
    program = rig.compile(Graph({"all": x + x, "some": ir.gather(x, at)}))
    for count, rows in ((2, [1]), (2, [1, 0, 1]), (9, [8, 2, 5]), (9, []), (0, [])):
        values = np.arange(3 * count, dtype=np.float32).reshape(count, 3)
        outputs = rig.run(program, {"x": values, "at": np.array(rows, np.int32)})
        compare(f"With {count} tokens, a sum", outputs["all"], 2 * values)
        compare(f"With {len(rows)} wanted, a gather", outputs["some"], values[rows])


def without_waiting(target: Target) -> None:
    """Each run sees the inputs that were written before it, and a read sees the last."""
    tally = _Tally(target, 300)
    for count in (300, 300, 7, 129, 1, 300, 0, 40) * 3:
        inputs = tally.adding(*range(count))
        tally.rig.launch(tally.program, inputs)
    total = tally.rig.outputs(tally.program, inputs)["total"]
    compare("After 24 runs with no read, the sum", total, tally.expected[:40])
    tally.check()


def replaced_arena(target: Target) -> None:
    tally = _Tally(target)
    for _ in range(3):
        tally.add(1, 2)
        old = tally.rig.arena
        before = read(old, 0, tally.program.arena_bytes)
        tally.rig.replace_arena()
        tally.add(2, 5)
        compare("An arena that was replaced", read(old, 0, len(before)), before)


def growing_state(target: Target) -> None:
    tally = _Tally(target, 2)
    for rows in (3, 64, 5000):
        tally.add(0, len(tally.expected) - 1)
        tally.grow(rows)
        tally.add(rows - 1, 0)


def shared_arena(target: Target) -> None:
    """Programs take turns with one arena and one state."""
    tally = _Tally(target)
    programs = [tally.program, *(tally.compile(ir.Dim("tokens", limit)) for limit in (2, 16))]
    for turn in range(9):
        tally.add(turn % 7, 7, program=programs[turn % 3])
    for turn in range(9):
        tally.rig.launch(programs[turn % 3], tally.adding(turn % 7, 7))
    tally.check()


def shared_weights(target: Target) -> None:
    """A weight serves several programs, is never changed, and outlives all but one of them."""
    values = np.arange(35 * 7, dtype=np.float32).reshape(35, 7) % 11
    w, bias = ir.constant(values), ir.constant(values[:, 0])
    x, rig = ir.input("x", (_TOKENS, 7)), Rig(target)
    programs = [rig.compile(Graph({"y": bias + ir.matmul(x * k, w)})) for k in (1, 2, 3)]
    while programs:
        for k, program in enumerate(programs, 1):
            y = rig.run(program, {"x": values[:3]})["y"]
            compare("A product", y, values[:, 0] + k * values[:3] @ values.T)
        del program, programs[-1]
    assert isinstance(w.origin, ir.Weight)
    compare("The caller's copy of a weight", w.origin.data, as_bytes(values))


def unused_values(target: Target) -> None:
    """A graph that only stores, one with no input, and one whose output is also read later."""
    rig, rows = Rig(target), np.arange(6, dtype=np.float32).reshape(2, 3)
    pool, x = ir.state("pool", (2, 3)), ir.input("x", (2, 3))
    rig.replace_pool("pool", as_bytes(0 * rows))
    store = rig.compile(Graph({}, [ir.scatter(pool, ir.constant([1, 0]), x)]))
    doubled = pool + pool
    fetch = rig.compile(Graph({"a": doubled, "b": doubled * 2, "again": doubled}))
    rig.run(store, {"x": rows})
    outputs = rig.run(fetch, {})
    for name, factor in (("a", 2), ("b", 4), ("again", 2)):
        compare(f"Output {name}", outputs[name], factor * rows[::-1])


def bad_indices(target: Target) -> None:
    """They may raise `InputError` or give any values, but must harm nothing else."""
    tally, bystander = _Tally(target), _Tally(target)
    bystander.add(0, 7)
    for bad in (8, -1, 1 << 20, 2**31 - 1, -(2**31)):
        inputs = {"at": np.array([bad], np.int32), "x": np.ones((1, _WIDTH), np.float32)}
        with contextlib.suppress(InputError):
            tally.rig.run(tally.program, inputs)
        tally.rig.read_pool("tally")  # It checks the bytes past the end.
        tally.rig.write_pool("tally", as_bytes(tally.expected))
        tally.add(3, 7)
    bystander.add(0, 7)


def profile(target: Target) -> None:
    """If it is offered, it has the effects of one run."""
    tally = _Tally(target)
    tally.add(1, 2)
    program, rig = tally.program, tally.rig
    if not isinstance(program.executable, Profiled):
        return
    inputs = tally.adding(2, 6, 0)
    times = program.executable.profile(rig.buffers(program), rig.feed(program, inputs))
    total = rig.outputs(program, inputs)["total"]
    compare("After `profile`, the sum", total, tally.expected[inputs["at"]])
    expect(times, "`profile` gave no kernel.")
    for time in times:
        expect(time.node in program.program.graph.nodes, f"{time} names no node of the program.")
        spans = time.start, time.seconds
        expect(time.name and all(0 <= s < math.inf for s in spans), f"{time} is not a time.")
    tally.add(1, 2)


CHECKS = (
    keeps_state,
    changing_extents,
    two_extents,
    without_waiting,
    replaced_arena,
    growing_state,
    shared_arena,
    shared_weights,
    unused_values,
    bad_indices,
    profile,
)
