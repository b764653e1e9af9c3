import itertools

import numpy as np
import pytest

from ferrule import ir
from ferrule.compiler.place import place


def cuts(devices):
    return sum(a != b for a, b in itertools.pairwise(devices))


@pytest.mark.parametrize("seed", range(30))
def test_no_assignment_has_fewer_cuts(seed):
    rng, values = np.random.default_rng(seed), [ir.input("x", [4])]
    for _ in range(9):
        values.append(values[-1] + values[rng.integers(len(values))])
    graph = ir.Graph({"y": values[-1]})
    allowed = {node: list(rng.permutation(3)[: rng.integers(1, 4)]) for node in graph.nodes}
    where = place(graph, allowed.get)
    assert all(where[node] in allowed[node] for node in graph.nodes)
    fewest = min(map(cuts, itertools.product(*allowed.values())))
    assert cuts([where[node] for node in graph.nodes]) == fewest


@pytest.mark.parametrize("first", ["a", "b"])
def test_a_tie_goes_to_the_first_choice(first):
    graph = ir.Graph({"y": ir.exp(ir.cos(ir.sin(ir.input("x", [4]))))})
    choices = {ir.sin: ["a"], ir.cos: sorted("ab", key=first.__ne__), ir.exp: ["b"]}
    assert list(place(graph, lambda node: choices[node.op]).values()) == ["a", first, "b"]
