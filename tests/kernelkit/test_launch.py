"""Sizes, and the barriers that byte ranges call for."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule import ir
from ferrule.kernelkit import Kernel, Launch, Size, View
from ferrule.kernelkit.kernel import Parameter
from ferrule.kernelkit.launch import into_waves

COPY = Kernel("copy", (Parameter("In", "x"), Parameter("Out", "y")), "", "")
VIEWS = st.builds(View, st.integers(0, 1), st.integers(0, 12), st.integers(1, 4))


def touched(view):
    return {(view.buffer, at) for at in range(view.offset, view.offset + view.nbytes)}


def depends(a, b):
    (read_a, written_a), (read_b, written_b) = (map(touched, x.arguments) for x in (a, b))
    return bool(written_a & (read_b | written_b) or read_a & written_b)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(VIEWS, VIEWS), max_size=30))
def test_waves_keep_the_order_and_end_only_at_a_hazard(pairs):
    launches = [Launch(COPY, None, Size(1), 1, pair) for pair in pairs]
    waves = into_waves(launches)
    assert list(itertools.chain(*waves)) == launches
    for wave in waves:
        assert not any(itertools.starmap(depends, itertools.combinations(wave, 2)))
    for wave, following in itertools.pairwise(waves):
        assert any(depends(launch, following[0]) for launch in wave)


@pytest.mark.parametrize(("extent", "groups"), [(0, 0), (1, 5), (2, 10), (9, 35)])
def test_a_size_follows_its_extent(extent, groups):
    size = Size.of(ir.Dim("tokens", 9), 2, 3).tiles(8) * 5
    assert size.at({"tokens": extent}) == groups
    assert size.limit == 35
