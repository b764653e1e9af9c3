from dataclasses import replace

import numpy as np
import pytest

from ferrule import ir
from ferrule.conformance.paged_batch import PagedBatch, only
from ferrule.errors import InputError
from ferrule.ir.dtypes import WRITABLE
from tests.cpu.bits import assert_same_bits
from tests.ir.paged_batch import BATCHES


def assert_reference(compile, batch, inputs, atol=5e-6):
    graph = batch.graph(inputs)
    out = compile(graph, threads=2)(**inputs)["out"]
    assert np.isfinite(out).all()
    np.testing.assert_allclose(out, ir.evaluate(graph, inputs)["out"], rtol=0, atol=atol)
    return out


@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
def test_equals_the_reference(compile, batch):
    assert_reference(compile, batch, batch.inputs())


def test_tokens_that_see_nothing_give_zeros(compile):
    inputs = BATCHES["window5"].inputs()
    blind = [0, 1, 10, -1]
    inputs["ends"][blind] = 0, 100, -3, 0
    assert not assert_reference(compile, BATCHES["window5"], inputs)[blind].any()


def test_pages_behind_the_window_may_be_gone(compile):
    batch = PagedBatch(((300, 4),), window=20)
    inputs = batch.inputs()
    inputs["table"][0, : (296 - 19) // batch.page_size] = -1
    assert_reference(compile, batch, inputs)


def test_huge_scores_do_not_overflow(compile):
    inputs = PagedBatch().inputs()
    inputs["q"] *= 1e6
    assert_reference(compile, PagedBatch(), inputs)


@pytest.mark.parametrize("dtype", WRITABLE, ids=str)
@pytest.mark.parametrize("window", [0, 131])
def test_the_same_bits_in_any_grouping_on_any_threads(compile, dtype, window):
    """On several threads a lone token's keys are split among them, and a long run's are not."""
    batch = PagedBatch(((270, 20), (130, 5)), 32, 32, dtype, dtype, window=window)
    inputs = batch.inputs()
    expected = compile(batch.graph(inputs))(**inputs)["out"]
    shuffled = np.random.default_rng(0).permutation(25)
    for threads in (1, 2, 3, 7):
        compiled = compile(batch.graph(inputs), threads)
        for rows in (slice(0), slice(25), [5], [6], [19], [24], [19, 24], slice(4, 9), shuffled):
            assert_same_bits(compiled(**only(inputs, rows))["out"], expected[rows])


def test_the_page_size_does_not_change_the_bits(compile):
    batches = [replace(PagedBatch(), page_size=size) for size in (16, 5)]
    inputs, other = (batch.inputs() for batch in batches)
    for sequence, (length, _) in enumerate(batches[0].spans):
        source = batches[0].slots(inputs["table"][sequence], length)
        target = batches[1].slots(other["table"][sequence], length)
        other["k"][target], other["v"][target] = inputs["k"][source], inputs["v"][source]
    other["q"] = inputs["q"]
    expected = compile(batches[0].graph(inputs))(**inputs)["out"]
    assert_same_bits(compile(batches[1].graph(other))(**other)["out"], expected)


@pytest.mark.parametrize("dtype", WRITABLE, ids=str)
@pytest.mark.parametrize("name", ["k", "v"])
def test_a_nan_in_the_cache_reaches_the_sequence_that_sees_it(compile, dtype, name):
    batch = PagedBatch(((140, 2), (9, 2)), key_type=dtype, value_type=dtype)
    inputs = batch.inputs()
    inputs[name][batch.slots(inputs["table"][0], 4)[-1], :, 5] = np.nan
    out = compile(batch.graph(inputs))(**inputs)["out"]
    assert np.isnan(out[:2, :, 5]).all() and np.isfinite(out[2:]).all()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("sequences", 4, "sequence 4"),
        ("sequences", -1, "sequence -1"),
        ("table", 1000, "page 1000"),
        ("ends", 200, "page -1"),
        ("ends", 2**31 - 1, "key position"),
    ],
)
def test_a_bad_index_is_an_error(compile, name, value, message):
    inputs = PagedBatch().inputs()
    inputs[name][0] = value
    with pytest.raises(InputError, match=message):
        compile(PagedBatch().graph(inputs))(**inputs)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["k", "v"])
def test_a_non_finite_entry_spares_the_neighbours_that_do_not_see_it(compile, name, poison):
    batch = PagedBatch(((20, 20),), 40, 40, group=1, window=3)
    inputs = batch.inputs()
    compiled = compile(batch.graph(inputs))
    clean = compiled(**inputs)["out"]
    inputs[name][batch.slots(inputs["table"][0], 8)[7], :, 39] = poison
    spared = np.r_[:7, 10:20]
    assert_same_bits(compiled(**inputs)["out"][spared], clean[spared])
