"""What a decode step costs, counted at dpctl's C interface."""

from ferrule import runtime
from ferrule_sycl import recording
from tests.engine.steps import decoding
from tests.models.tiny import write_llama


def test_a_step_is_at_most_ten_launches_a_layer_with_no_transfer_among_them(tmp_path, spy):
    def launches(layers):
        kinds = "q4_k", "q5_k", "q6_k"  # Q, K and V all differ.
        shape = {"layers": layers, "width": 512, "head_dim": 64}
        path = write_llama(tmp_path / f"{layers}.gguf", kinds, text=False, **shape)
        with runtime.load(path, "sycl", strict=True) as model:
            steps = decoding(model)
            next(steps)
            spy.calls.clear()
            next(steps)
            commands = spy.commands()
        count = commands.count("SubmitNDRange")
        # The inputs before; and after, the candidates' ids and logits, and the one wait.
        assert commands == [
            "Memcpy",
            *["SubmitNDRange"] * count,
            "Memcpy",
            "Memcpy",
            "SubmitBarrier",
        ]
        return count

    assert 0 < launches(2) - launches(1) <= 10


def test_new_lengths_bind_nothing(tmp_path, spy, monkeypatch):
    with runtime.load(write_llama(tmp_path / "model.gguf"), "sycl") as model:
        model.logits([1] * 100)
        monkeypatch.delattr(recording, "_Bound")
        spy.calls.clear()
        for length in (17, 33, 128):
            model.logits([1] * length)
        assert spy.commands().count("SubmitBarrier") == 3
