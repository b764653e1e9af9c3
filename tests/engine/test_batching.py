"""Many callers, one loop: threads, streams, fairness, cancelling, and memory running out."""

import itertools
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ferrule import FerruleError, InputError, OutOfMemoryError
from ferrule.engine.pages import Pages
from tests.engine.families import FAMILIES, LETTERS, SEEDED, family, load, logits_seen, steps_of
from tests.engine.steps import held, request_for
from tests.models.tiny import VOCABULARY, random_ids


def submit(model, prompt, **options):
    request = request_for(model, prompt, **SEEDED | options)
    model._engine.submit([request])
    return request


@pytest.mark.parametrize("name", FAMILIES)
def test_no_way_of_running_changes_a_bit(name):
    """Batches of 1 to 32, chunk sizes, threads, a cold and a warm cache, and drafts."""
    shared = random_ids(70)
    prompts = [[*shared[: 10 + 2 * at], at % 2, 0, 0, 1, 0, 1, 1, 1, 0, 0] for at in range(32)]
    two = {**SEEDED, "logit_bias": {0: 100, 1: 100}}  # So that a lookup has something to find.
    ways = [
        ({"prefix_cache": False}, [1] * 32),
        ({"prefill_chunk": 7, "threads": 2}, [2, 3, 5, 8, 14]),
        ({"prefill_chunk": 33, "threads": 3}, [15, 17, 32]),
        ({"speculate": "ngram", "back_off": False}, [1, 31, 16, 16]),
        ({"draft": family(name), "back_off": False}, [32, 4]),
    ]
    with logits_seen() as seen:
        for options, sizes in ways:
            with load(name, **options) as model:
                queue, results = iter(prompts * 2), []
                for size in sizes:
                    batch = [next(queue) for _ in range(size)]
                    results += model.generate_batch(batch, max_tokens=5, **two)
            assert any(r.stats.cached_tokens for r in results) == ("prefix_cache" not in options)
            assert any(r.stats.drafted for r in results) == ("back_off" in options)
    assert len(seen) == 5 * 32
    assert {len(rows) for rows in seen.values()} == {1}


@pytest.mark.parametrize("name", FAMILIES)
def test_threads_get_their_own_answers(name):
    prompts = [random_ids(40)[: 30 + at] + random_ids(at % 7, at) for at in range(40)]
    with load(name, prefix_cache=False) as model:
        expected = [x.tokens for x in model.generate_batch(prompts, max_tokens=12, **SEEDED)]
        rows = model.logits(prompts[0])

    def work(at):
        dropped = model.generate(prompts[at], stream=True, **LETTERS)
        next(dropped)
        if at % 5 == 0:
            np.testing.assert_array_equal(model.logits(prompts[0]), rows)
        if at % 2:
            return model.generate(prompts[at], max_tokens=12, **SEEDED).tokens
        pieces = model.generate(prompts[at], stream=True, max_tokens=12, **SEEDED)
        return [token for piece in pieces for token in piece.tokens]

    with load(name, speculate="ngram", prefill_chunk=64) as model, steps_of(model) as steps:
        with ThreadPoolExecutor(20) as pool:
            assert [*pool.map(work, range(40))] == expected
        assert max(map(len, steps)) > 4
        assert not held(model)


def test_more_interleaved_streams_than_can_run_at_once():
    prompts, options = [random_ids(5, at) for at in range(40)], {"max_tokens": 40, **LETTERS}
    with load("attention") as model:
        expected = [result.text for result in model.generate_batch(prompts, **options)]
        streams = [model.generate(ids, stream=True, **options) for ids in prompts]
        texts, order = [""] * 40, random.Random(0)
        while live := [at for at, stream in enumerate(streams) if stream]:
            piece = next(streams[at := order.choice(live)])
            texts[at] += piece.text
            streams[at] = None if piece.result else streams[at]
        assert texts == expected


def test_a_stream_that_is_not_read_soon_stops():
    with load("attention") as model, steps_of(model) as steps:
        unread = model.generate([1], stream=True, **LETTERS)
        next(unread)
        model.generate([2], max_tokens=100, **SEEDED)
        assert [len(step) for step in steps] == [1] + [2] * 16 + [1] * 84


def test_a_cancelled_request_takes_no_further_step():
    with load("attention", prefill_chunk=16) as model, steps_of(model) as steps:
        long = submit(model, random_ids(500))
        model._engine.batcher.step()
        long.cancelled = True
        model.generate([1], max_tokens=2, **SEEDED)
        assert steps == [[(0, 16)], [(0, 1)], [(1, 1)]]
        assert not held(model)


def test_a_long_prompt_holds_up_neither_a_reply_nor_a_short_prompt():
    with load("attention", prefill_chunk=16) as model, steps_of(model) as steps:
        replying = submit(model, [1])
        model._engine.batcher.step()
        long, short = submit(model, random_ids(500)), submit(model, random_ids(20, 1), max_tokens=1)
        while not short.done:
            model._engine.batcher.step()
        assert len(steps) <= 5 and len(replying.ids) == 1 + len(steps)
        assert 15 <= long.seat.sequence.cached < 100


def test_short_prompts_do_not_starve_a_long_one():
    with load("attention", prefill_chunk=16) as model:
        long = submit(model, random_ids(160), max_tokens=1)
        for at in range(20):
            submit(model, random_ids(16, 1 + at), max_tokens=1)
            model._engine.batcher.step()
        assert long.done


def test_a_large_batch_does_not_hold_up_another_caller():
    with load("attention") as model:
        batch = [request_for(model, [at], **SEEDED) for at in range(100)]
        model._engine.submit(batch)
        model._engine.batcher.step()
        assert len(model.generate([1], max_tokens=3, **SEEDED).tokens) == 3
        assert max(len(request.ids) for request in batch) == 5


def test_one_requests_error_is_its_own():
    with load("attention") as model:
        expected = model.generate([1], max_tokens=6, **SEEDED).tokens
        good = submit(model, [1], max_tokens=6)
        with pytest.raises(InputError, match="forbids"):
            model.generate([2], logit_bias=dict.fromkeys(range(VOCABULARY), -np.inf))
        while not good.done:
            model._engine.batcher.step()
        assert good.ids[1:] == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_ctrl_c_in_a_step_spares_the_other_requests(name, monkeypatch):
    with load(name, speculate="ngram", back_off=False) as model:
        options = {"max_tokens": 30, **LETTERS}
        expected = model.generate([1, 2, 3] * 15, **options).text
        stream = model.generate([1, 2, 3] * 15, stream=True, **options)
        text, scheduler = next(stream).text, model._engine.scheduler

        def interrupted(*arguments, run=scheduler.run):
            run(*arguments)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(scheduler, "run", interrupted)
            model.generate([5])
        assert text + "".join(piece.text for piece in stream) == expected
        assert not held(model)


@pytest.mark.parametrize("options", [{}, {"prefix_cache": False}, {"speculate": "ngram"}], ids=str)
@pytest.mark.parametrize("name", FAMILIES)
def test_requests_are_preempted_when_pages_run_out(name, options, monkeypatch):
    prompts = [random_ids(20 + at, at) for at in range(6)]
    with load(name, context=96) as model:
        expected = [result.tokens for result in model.generate_batch(prompts, **SEEDED)]

    def capped(pages, count, lengthen=Pages._lengthen):
        if count > (2 + 2 * pages.recurrent) * pages.fitted:
            raise OutOfMemoryError("There is no more.")
        lengthen(pages, count)

    monkeypatch.setattr(Pages, "_lengthen", capped)
    with load(name, context=96, **options) as model, steps_of(model) as steps:
        assert [result.tokens for result in model.generate_batch(prompts, **SEEDED)] == expected
        assert sum(count for step in steps for _, count in step) > 6 * 95
        assert not held(model)


def test_the_host_is_not_asked_for_more_than_it_has_free(monkeypatch):
    with load("attention", context=64) as model, steps_of(model) as steps:
        monkeypatch.setattr("ferrule_cpu.system.free_bytes", lambda: 0)
        results = model.generate_batch([[at] for at in range(8)], max_tokens=3, **SEEDED)
        assert [len(result.tokens) for result in results] == [3] * 8
        assert max(map(len, steps)) == 2


def test_closing_ends_every_waiting_thread():
    model, started = load("attention"), threading.Barrier(5)

    def work():
        started.wait()
        with pytest.raises(Exception, match="closed"):
            while True:
                model.generate([1], **SEEDED)

    with ThreadPoolExecutor(4) as pool:
        workers = [pool.submit(work) for _ in range(4)]
        started.wait()
        model.generate([1], max_tokens=20, **SEEDED)
        model.close()
        assert [worker.result(10) for worker in workers] == [None] * 4


@pytest.mark.parametrize("options", [{}, {"speculate": "ngram", "back_off": False}], ids=str)
def test_a_recurrent_model_with_no_room_for_a_checkpoint(options, monkeypatch):
    ids = random_ids(100)
    with load("recurrent") as model:
        expected = model.generate(ids, max_tokens=40, **SEEDED).tokens
    with load("recurrent", prefill_chunk=32, **options) as model, steps_of(model) as steps:
        monkeypatch.setattr("ferrule_cpu.system.free_bytes", lambda: 0)
        assert model.generate(ids, max_tokens=40, **SEEDED).tokens == expected
        assert [step[0][0] for step in steps[:5]] == [0, 32, 64, 96, 100]


def test_ctrl_c_at_any_call_of_a_step_hangs_and_garbles_nothing():
    """Another's stream goes on as it would have, or fails by name."""
    options, failures = {"max_tokens": 4, **LETTERS}, 0

    def interrupt_at(count):
        def profile(frame, event, argument):
            nonlocal count
            code = frame.f_code  # A generator that is being collected would swallow the error.
            ours = "ferrule/engine" in code.co_filename and code.co_name != "<genexpr>"
            if ours and event in ("call", "c_return"):
                count -= 1
                if not count:
                    raise KeyboardInterrupt

        sys.setprofile(profile)

    with load("attention", prefix_cache=False, speculate="ngram") as model:
        expected = model.generate([1], **options).text
        for count in itertools.count(1):
            stream = model.generate([1], stream=True, **options)
            text = next(stream).text
            requests = [request_for(model, [2], max_tokens=3, **SEEDED)]
            try:
                interrupt_at(count)
                model._engine.complete(requests)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            try:
                assert text + "".join(piece.text for piece in stream) == expected
            except FerruleError as error:
                failures += 1
                assert "interrupted" in str(error)
    assert count > 500 and failures < count / 10


def test_a_tiny_chunk_lets_a_new_caller_in():
    with load("attention", prefill_chunk=4) as model, steps_of(model) as steps:
        model._engine.submit([request_for(model, [1], **SEEDED) for _ in range(4)])
        model._engine.batcher.step()
        model.generate([2], max_tokens=1)
        assert len(steps) == 2


def test_a_request_that_ends_as_its_drafter_runs_out_of_memory(monkeypatch):
    def settle(tracks):
        raise OutOfMemoryError("There is no more.")

    with load("attention", draft=family("attention")) as model:
        monkeypatch.setattr(model._engine.drafter, "settle", settle)
        requests = [submit(model, random_ids(32, seed), max_tokens=1) for seed in range(2)]
        for request in requests:
            request.frugal = True
        model._engine.batcher.step()
        assert [len(request.result().tokens) for request in requests if request.done] == [1, 1]
