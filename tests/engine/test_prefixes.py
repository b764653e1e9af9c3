"""What was computed once is not computed again, within a limit, and nothing leaks between users."""

import random

import pytest

from ferrule import InputError
from ferrule.engine.cache import PAGE_SIZE
from tests.engine.families import FAMILIES, LETTERS, SEEDED, family, load, logits_seen, steps_of
from tests.engine.steps import held, pools
from tests.models.tiny import random_ids

ONE = {"max_tokens": 1, **SEEDED}
REPLY = {**LETTERS, "max_tokens": 70}


def computed(model, prompt, **options):
    with steps_of(model) as steps:
        result = model.generate(prompt, **ONE | options)
    count = sum(count for step in steps for _, count in step)
    assert count == len(prompt) - result.stats.cached_tokens
    return count


@pytest.mark.parametrize("name", FAMILIES)
def test_a_follow_up_on_a_long_chat_computes_its_new_tokens_and_at_most_a_page(name):
    messages = [{"role": "user", "content": "Some words. " * 166}]
    with load(name) as model:
        last = model.chat(messages, **REPLY)
        assert len(last.prompt) > 2000
        for turn in range(3):
            messages += [{"role": "bot", "content": last.text}, {"role": "user", "content": "Why?"}]
            known = len(last.prompt) + len(last.tokens)
            with steps_of(model) as steps:
                last = model.chat(messages, **LETTERS | {"max_tokens": 70 + 11 * turn})
            assert known - PAGE_SIZE <= last.stats.cached_tokens == steps[0][0][0] <= known


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_turn_may_differ_near_the_end_of_the_last_prompt_or_reply(name, drafts):
    """As where a template drops the reasoning that it had opened, or trims the reply."""
    options = {"draft": family(name), "back_off": False} if drafts else {}
    with load(name, prefill_chunk=50, **options) as model:
        for length in (95, 96, 97, 100, 112, 127):
            prompt = random_ids(length, length)
            whole = prompt + model.generate(prompt, **REPLY).tokens
            for same in (length, length - 1, length - 15, len(whole), len(whole) - 15):
                assert computed(model, [*whole[:same], 256, same % 256]) <= 2 + PAGE_SIZE


@pytest.mark.parametrize("name", FAMILIES)
def test_a_shared_system_prompt(name):
    """A checkpoint is made where a second prompt is seen to part from the first."""
    system = random_ids(200)
    with load(name) as model:
        counts = [computed(model, system + random_ids(100, 1 + user)) for user in range(4)]
    assert counts == [300, 108 if name == "attention" else 300, 108, 108]


@pytest.mark.parametrize("name", FAMILIES)
def test_any_order_of_requests_equals_a_fresh_model_and_keeps_to_the_limit(name):
    order, texts = random.Random(0), [random_ids(10)]
    for at in range(30):
        stem = order.choice(texts[-5:])
        texts.append(
            stem[: order.randint(len(stem) // 2, 150)] + random_ids(order.randint(1, 70), at)
        )
    batches = [order.sample(texts, order.randint(1, 3)) for _ in range(20)]
    with logits_seen() as seen:
        for tenths in (0, 12, 40, 1000):
            with load(name) as model:
                limit = model._engine.seats.prefixes.cost(96) * tenths // 10
            with load(name, prefix_cache=limit, context=256, prefill_chunk=40) as model:
                reused = 0
                for batch in batches:
                    results = model.generate_batch(batch, **ONE | {"max_tokens": 4})
                    reused += sum(result.stats.cached_tokens for result in results)
                    assert sum(p.held * p.nbytes for p in pools(model).values()) <= limit
                assert bool(reused) == bool(tenths)
                assert not held(model) and not model._engine.seats.prefixes.nbytes
    assert {len(rows) for rows in seen.values()} == {1}


def test_the_least_recently_used_goes_first():
    a, b, c = (random_ids(65, seed) for seed in range(3))
    with load("attention") as model:
        limit = model._engine.seats.prefixes.cost(4 * PAGE_SIZE)
    with load("attention", prefix_cache=limit) as model:
        assert [computed(model, ids) for ids in (a, b, a, c, a, b)] == [65, 65, 1, 65, 1, 65]


def test_by_default_it_takes_no_more_than_was_fitted():
    with load("attention", context=128) as model:
        for seed in range(20):
            computed(model, random_ids(100, seed))
        assert len(pools(model)["pages"]) == 4


def test_pages_count_only_where_they_were():
    page, other = random_ids(PAGE_SIZE), random_ids(PAGE_SIZE, 1)
    with load("attention") as model:
        computed(model, [*other, *page, 1])
        assert computed(model, [*page, *page, 1]) == 65


@pytest.mark.parametrize("value", [-1, 1.5, "1G"])
def test_a_bad_limit(value):
    with pytest.raises(InputError, match="prefix_cache must be True, False or a number of bytes"):
        load("attention", prefix_cache=value)


def test_checkpoints_may_have_the_room_that_pages_leave():
    chats = [random_ids(300, seed) for seed in range(3)]
    with load("recurrent") as model:
        for turn in range(4):
            for chat in chats:
                result = model.generate([*chat, 256], **REPLY)
                assert not turn or result.stats.cached_tokens >= len(chat) - PAGE_SIZE
                chat += [256, *result.tokens]
