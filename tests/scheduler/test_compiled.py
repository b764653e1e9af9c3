from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ferrule import ir, runtime
from ferrule.errors import FerruleError, InputError
from ferrule.scheduler import Guard

T = ir.Dim("t", 3)
GRAPH = ir.Graph({"y": ir.input("x", [T]) + ir.cast(ir.input("n", [T], ir.I32), dtype=ir.F32)})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": [1]}, "missing: n"),
        ({"x": [1] * 4, "n": [1] * 4}, r"32\[t<=3\].*given \(4,\)"),
        ({"x": [1, 2], "n": [1]}, r"but was given \([12],\)"),
        ({"x": 1, "n": 1}, r"given \(\)"),
        ({"x": [[1]], "n": [1]}, r"given \(1, 1\)"),
        ({"x": [1], "n": [1.5]}, "float64 values"),
        ({"x": ["a"], "n": [1]}, "U1 values"),
        ({"x": [1, [2]], "n": [1, 2]}, "not an array"),
        ({"x": [1], "n": [2**31]}, "32 bits"),
    ],
)
def test_bad_inputs_are_named_and_do_no_harm(inputs, message):
    with runtime.compile(GRAPH, "cpu") as compiled:
        with pytest.raises(InputError, match=message):
            compiled(**inputs)
        assert compiled(x=[1], n=[2])["y"].tolist() == [3]


def test_inputs_are_converted_and_unused_ones_ignored():
    with runtime.compile(GRAPH, "cpu") as compiled:
        strided = np.arange(6, dtype=np.float32)[::-2]
        assert compiled(x=strided, n=[True, False, True], other=None)["y"].tolist() == [6, 3, 2]
        assert compiled(x=[], n=[])["y"].shape == (0,)


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [({}, {}, "not dict"), (GRAPH, {"threads": 0}, "threads"), (GRAPH, {"treads": 1}, "treads")],
)
def test_bad_arguments_to_compile(graph, options, message):
    with pytest.raises(InputError, match=message):
        runtime.compile(graph, "cpu", **options)


def test_a_closed_graph_says_so():
    with runtime.compile(GRAPH, "cpu") as compiled:
        compiled.close()
    with pytest.raises(FerruleError, match="closed"):
        compiled(x=[1], n=[1])


def test_threads_take_turns():
    with runtime.compile(GRAPH, "cpu") as compiled, ThreadPoolExecutor(4) as threads:
        sums = threads.map(lambda i: compiled(x=[i], n=[i])["y"].item(), range(300))
        assert list(sums) == list(range(0, 600, 2))


def test_a_guard_refuses_reentry_and_puts_off_a_close_from_inside():
    events = []
    guard = Guard("thing", lambda: events.append("released"))
    with pytest.raises(FerruleError, match="it interrupted"):
        guard.call(guard.call, list)
    guard.call(lambda: (guard.close(), events.append("finished")))
    assert events == ["finished", "released"]
