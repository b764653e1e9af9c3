import threading

import pytest

from ferrule import runtime
from tests.models.tiny import random_ids, write_llama


@pytest.fixture
def model(tmp_path):
    with runtime.load(write_llama(tmp_path / "m.gguf"), "cpu", threads=1, prefill_chunk=8) as model:
        yield model


@pytest.mark.parametrize("prompt", [1, 400], ids=["in the reply", "in the prompt"])
def test_another_thread_closes_one_in_mid_step(model, monkeypatch, prompt):
    stream, steps = model.generate(random_ids(prompt), stream=True, ignore_eos=True), []
    runner = model._engine._runner

    def run(*arguments, run=runner.run):
        steps.append(None)
        if len(steps) == 3:
            (closer := threading.Thread(target=stream.close)).start()
            closer.join()
        return run(*arguments)

    monkeypatch.setattr(runner, "run", run)
    assert all(piece.result is None for piece in stream)
    assert len(steps) == 3
    assert not model._engine.batcher.active


def test_leaving_its_block_cancels_it(model):
    with model.generate([1], stream=True, ignore_eos=True) as stream:
        next(stream)
    assert list(stream) == []
    assert len(model.generate([1], max_tokens=2, ignore_eos=True).tokens) == 2
    assert not model._engine.batcher.active
