"""A head that is always right is accepted in full."""

import pytest

from ferrule import runtime
from tests.drafters import constructed
from tests.drafters.constructed import REACH, cycle

KINDS = "mtp", "eagle3", "dflash", "dflash2"
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(params=KINDS)
def load(request, tmp_path):
    def load(quantized=False, **options):
        def written(name):
            return getattr(constructed, name)().write(tmp_path / f"{name}.gguf", (), quantized)

        # A head's file says what kind it is.
        kind = request.param
        drafting = {"speculate": kind} if kind == "mtp" else {"draft": written(kind)}
        return runtime.load(
            written("target_with_mtp"), "cpu", back_off=False, **drafting, **options
        )

    return load


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_alone(load, kv_type):
    with load(quantized=kv_type == "q8_0", kv_type=kv_type, prefill_chunk=24) as model:
        result = model.generate(cycle(3, 50), max_tokens=41, **GREEDY)
    assert list(result.tokens) == cycle(3, 91)[50:]
    assert result.stats.accepted == result.stats.drafted == 30


def test_in_a_batch_and_from_reused_prefixes(load):
    prompts = [cycle(start, REACH + 2 * start) for start in range(31)]
    with load() as model:
        first, again = (model.generate_batch(prompts, max_tokens=13, **GREEDY) for _ in range(2))
    assert any(result.stats.cached_tokens for result in again)
    for ids, result in zip(prompts * 2, first + again, strict=True):
        assert list(result.tokens) == cycle(ids[-1], 14)[1:]
        assert result.stats.accepted == result.stats.drafted > 0


def test_under_rejection_sampling(load):
    with load(verify="rejection") as model:
        result = model.generate(cycle(3, 9), max_tokens=21, temperature=0.1, seed=1)
    assert result.stats.accepted == result.stats.drafted == 15


def test_from_a_saved_state(load, tmp_path):
    ids, path = cycle(3, 65), tmp_path / "state"
    with load() as model:
        model.save_state(path, ids)
    with load() as model:
        model.restore_state(path)
        stats = model.generate(ids, max_tokens=9, **GREEDY).stats
    assert (stats.cached_tokens, stats.drafted, stats.accepted) == (64, 6, 6)
