"""What a decode step costs, counted at the OpenCL API."""

import pytest

from ferrule import runtime
from ferrule_opencl.api import cl
from tests.engine.steps import decoding
from tests.models.tiny import write_llama


@pytest.fixture
def calls(monkeypatch):
    """The names of the calls that make or queue something, in order."""
    calls = []

    def spy(name, function):
        return lambda *arguments, **more: calls.append(name) or function(*arguments, **more)

    for name in ("enqueue_nd_range_kernel", "enqueue_copy", "enqueue_fill_buffer", "Kernel"):
        monkeypatch.setattr(cl, name, spy(name, getattr(cl, name)))
    return calls


def test_a_step_is_at_most_ten_launches_a_layer_with_no_transfer_among_them(tmp_path, calls):
    def launches(layers):
        kinds = "q8_0", "f16", "f32"  # Q, K and V all differ.
        path = write_llama(tmp_path / f"{layers}.gguf", kinds, layers=layers, text=False)
        with runtime.load(path, "opencl", strict=True) as model:
            steps = decoding(model)
            next(steps)
            calls.clear()
            next(steps)
        count = calls.count("enqueue_nd_range_kernel")
        # The inputs before; and after, the candidates' ids, their logits and the fault report.
        assert calls == [
            "enqueue_copy",
            *["enqueue_nd_range_kernel"] * count,
            *["enqueue_copy"] * 3,
        ]
        return count

    assert 0 < (launches(5) - launches(2)) / 3 <= 10


def test_new_lengths_bind_nothing(tmp_path, calls):
    with runtime.load(write_llama(tmp_path / "model.gguf"), "opencl") as model:
        model.logits([1] * 100)
        calls.clear()
        for length in (17, 33, 128):
            model.logits([1] * length)
    assert set(calls) == {"enqueue_copy", "enqueue_nd_range_kernel"}
