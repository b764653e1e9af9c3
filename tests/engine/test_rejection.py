"""Rejection sampling gives the target's distribution, and the sampling modes change no bit."""

from collections import Counter

import numpy as np
import pytest

from ferrule import InputError, runtime
from ferrule.engine.options import GenerationOptions
from ferrule.engine.sampler import Sampler
from tests.engine.families import family, load
from tests.models.tiny import VOCABULARY, write_llama

OPEN = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
CRITICAL = {1: 10.83, 2: 13.82, 3: 16.27, 4: 18.47, 26: 54.05}
"""Of chi-square at 0.001, by degrees of freedom."""


def assert_drawn_from(counts, chances):
    possible, total = {key for key, chance in chances.items() if chance}, counts.total()
    assert counts.keys() <= possible
    found = sum((counts[k] - total * chances[k]) ** 2 / (total * chances[k]) for k in possible)
    assert found < CRITICAL[len(possible) - 1]


def logits(chances):
    with np.errstate(divide="ignore"):
        return np.log(np.array(chances, np.float32))


@pytest.mark.parametrize(
    ("p", "q", "options", "expected"),
    [
        ([0.4, 0.3, 0.2, 0.07, 0.03], [0.05, 0.1, 0.15, 0.3, 0.4], {}, None),
        ([0.5, 0.3, 0.2, 0, 0], [0, 0, 0, 0.6, 0.4], {}, None),
        ([0.5, 0.3, 0.2, 0, 0], [0.5, 0.3, 0.2, 0, 0], {}, None),
        ([0.5, 0.3, 0.2, 0, 0], [0, 1, 0, 0, 0], {}, None),
        ([0.4, 0.3, 0.2, 0.1], [0.1, 0.3, 0.4, 0.2], {"top_k": 2}, [4, 3, 0, 0]),
        ([0.4, 0.3, 0.2, 0.1], [0.1, 0.3, 0.4, 0.2], {"temperature": 0.5}, [16, 9, 4, 1]),
        ([0.4, 0.3, 0.2, 0.1], [0.4, 0.3, 0.2, 0.1], {"logit_bias": {0: -np.inf}}, [0, 3, 2, 1]),
    ],
)
def test_a_judged_draw(p, q, options, expected):
    counts, accepted, trials = Counter(), 0, 3000
    sampler = Sampler(GenerationOptions(seed=0, **OPEN | options))
    for position in range(trials):
        guess, odds = sampler.propose(logits(q), None, position, 0)
        counts[token := sampler.judge(logits(p), range(position), None, guess, odds)] += 1
        accepted += token == guess
    wanted = np.array(expected or p) / sum(expected or p)
    assert_drawn_from(counts, dict(enumerate(wanted)))
    assert accepted / trials == pytest.approx(np.minimum(wanted[odds[0]], odds[1]).sum(), abs=0.03)


@pytest.mark.parametrize("bounds", [{}, {"n_min": 2, "p_min": 0.45}], ids=str)
def test_whole_replies_through_the_engine(tmp_path, bounds):
    """Both models can say only three tokens, and their 27 replies are counted."""

    def model_file(seed):
        head = np.random.default_rng(seed).normal(0, 0.08, (3, 64)).astype("f4")
        tensors = {"output.weight": head, "token_embd.weight": head[::-1] * 12}
        return write_llama(tmp_path / f"{seed}.gguf", text=False, tensors=tensors)

    options = {"draft": model_file(2), "verify": "rejection", "back_off": False, **bounds}
    with runtime.load(model_file(1), "cpu", threads=1, **options) as model:
        sets = [GenerationOptions(max_tokens=4, seed=seed, **OPEN) for seed in range(5000)]
        results = model._engine.complete([model._intake.request([0], each) for each in sets])
        first = Counter(result.tokens[0] for result in results).most_common(1)[0][0]
        chances = {}
        for reply in np.ndindex(3, 3, 3):
            odds = np.exp(model.logits([0, first, *reply])[1:4].astype(float))
            chances[reply] = (odds / odds.sum(1, keepdims=True))[range(3), reply].prod()
    assert_drawn_from(
        Counter(tuple(r.tokens[1:]) for r in results if r.tokens[0] == first), chances
    )
    assert (
        0.3 < sum(r.stats.accepted for r in results) / sum(r.stats.drafted for r in results) < 0.95
    )


@pytest.mark.parametrize("verify", ["match", "rejection"])
@pytest.mark.parametrize(
    ("mode", "neutral", "kept"),
    [
        ("no_topk", {"top_k": 0}, {"top_p": 0.8}),
        ("no_topp", {"top_p": 1}, {"top_k": 9}),
        ("no_topk_no_topp", {"top_k": 0, "top_p": 1}, {}),
    ],
)
def test_a_mode_equals_full_with_its_filters_neutral(mode, neutral, kept, verify):
    def replies(mode, **options):
        drafts = {"draft": family("window"), "verify": verify, "back_off": False}
        with load("attention", advanced_sampling_mode=mode, **drafts) as model:
            options |= {"max_tokens": 30, "seed": 1, "ignore_eos": True, **kept}
            results = [model.generate([1], temperature=t, **options) for t in (0, 1)]
            plans = set(model._engine.scheduler._plans)
        return [(result.tokens, result.stats.accepted) for result in results], plans

    assert replies(mode) == replies(mode, **neutral) == replies("full", min_p=0, **neutral)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("no_topk", {"top_k": 40}),
        ("no_topk", {"min_p": 0.1}),
        ("no_topp", {"top_p": 0.9}),
        ("no_topk_no_topp", {"top_k": 1}),
        ("no_topk_no_topp", {"top_p": 0}),
    ],
)
def test_a_request_that_needs_a_skipped_filter_is_refused(mode, options):
    with load("attention", advanced_sampling_mode=mode) as model:
        with pytest.raises(InputError, match=f"{next(iter(options))} is .*{mode}', which skips"):
            model.generate([1], stream=True, **options)
        assert model.generate([1], max_tokens=1, top_k=VOCABULARY, ignore_eos=True).tokens
