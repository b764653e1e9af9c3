"""Fails each call to a device in turn. The collector is off, so memory must go with no help."""

import gc
import itertools

import numpy as np
import pytest

from ferrule import BackendError, DeviceLostError, OutOfMemoryError, ir, runtime
from tests.models.tiny import random_ids, write_llama
from tests.plugin.fakes import MeteredBackend, install, metered_host

TYPED = {
    OutOfMemoryError: (OutOfMemoryError, "ran out of memory.*context or prefill_chunk"),
    MemoryError: (OutOfMemoryError, "ran out of memory"),
    DeviceLostError: (DeviceLostError, "was lost"),
    KeyError: (BackendError, "backend failed on .*KeyError"),
    KeyboardInterrupt: (KeyboardInterrupt, None),
}
PROMPTS = [random_ids(length, length) for length in (3, 4, 5)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("failures") / "m.gguf", text=False)


@pytest.fixture
def sides(monkeypatch):
    sides = {"fake": MeteredBackend(), "host": metered_host()}
    install(monkeypatch, *sides.values())
    gc.disable()
    yield sides
    gc.enable()


def load(path, **options):
    return runtime.load(path, "fake", **{"threads": 1, "gpu_layers": 1, "context": 32, **options})


def answer(model):
    """The cache has one page, so this grows it twice; it also needs a plan for a small batch."""
    return [r.tokens for r in model.generate_batch(PROMPTS, max_tokens=2, temperature=0)]


def assert_empty(sides):
    assert [(len(side.held), side.open_devices) for side in sides.values()] == [(0, 0), (0, 0)]


def assert_typed(error, planted, name):
    kind, message = TYPED[planted]
    assert error.type is kind
    if message:
        error.match(f"{name}:0")
        error.match(message)
        assert type(error.value.__cause__) is planted


@pytest.mark.parametrize("method", ["allocate", "upload", "compile"])
@pytest.mark.parametrize(
    ("name", "planted"), [*(("fake", e) for e in TYPED), ("host", MemoryError)]
)
def test_a_failed_load_leaves_nothing(path, sides, name, planted, method):
    load(path).close()
    calls = sides[name].counts()[method]
    assert calls
    for n in range(calls):
        sides[name].fault = method, n, planted
        with pytest.raises(BaseException) as error:
            load(path)
        assert_typed(error, planted, name)
        assert_empty(sides)


@pytest.mark.parametrize("planted", [OutOfMemoryError, KeyError])
@pytest.mark.parametrize("name", ["fake", "host"])
def test_a_device_that_fails_to_open_leaves_no_other_open(path, sides, name, planted):
    sides[name].fault = "open", 0, planted
    with pytest.raises(TYPED[planted][0], match=f"{name}:0.*planted"):
        load(path)
    assert_empty(sides)


@pytest.mark.parametrize("method", ["allocate", "compile", "write", "run", "read"])
@pytest.mark.parametrize(
    ("name", "planted"),
    [("fake", OutOfMemoryError), ("fake", KeyError), ("host", OutOfMemoryError)],
)
def test_a_model_outlives_a_failure_in_mid_generation(path, sides, name, planted, method):
    def settled(model):
        model.generate(PROMPTS[0], max_tokens=1)  # The plan that a smaller batch needs.
        return np.array([side.held_bytes() for side in sides.values()])

    with load(path) as model:
        expected = answer(model)
        held = settled(model)
    for n in itertools.count():
        with load(path) as model:
            sides[name].fault = method, n, planted
            try:
                assert answer(model) == expected
                if sides[name].fault:
                    break
                assert planted is OutOfMemoryError  # It went on with less.
            except BackendError:
                assert planted is not OutOfMemoryError
                assert_typed(pytest.ExceptionInfo.from_current(), planted, name)
            assert answer(model) == expected
            trimmed = planted is OutOfMemoryError and (settled(model) <= held).all()
            assert trimmed or (settled(model) == held).all()
        assert_empty(sides)
    assert sides[name].fault == (method, 0, planted)  # Every call has had its turn.
    assert n > 0


@pytest.mark.parametrize("method", ["allocate", "compile", "write", "run", "read"])
def test_after_a_loss_every_call_says_so_and_close_works(path, sides, method):
    model = load(path)
    waiting = model.generate([1], stream=True)
    sides["fake"].fault = method, 0, DeviceLostError
    with pytest.raises(DeviceLostError) as held:
        answer(model)
    calls = len(sides["fake"].calls)
    for call in (
        lambda: answer(model),
        lambda: model.logits([1]),
        lambda: model.generate([1], stream=True),
        lambda: next(waiting),
    ):
        with pytest.raises(DeviceLostError, match=r"fake:0 was lost.*planted"):
            call()
    assert len(sides["fake"].calls) == calls
    sides["fake"].fault = "close", 0, RuntimeError
    model.close()
    assert_empty(sides)
    assert held.value.__traceback__


def test_a_cache_that_cannot_grow_shrinks_back(path, sides):
    device, host = sides.values()
    with load(path, context=4096, prefill_chunk=64) as model:
        before = model.logits(random_ids(1024))
        held = device.held_bytes(), host.held_bytes()
        pool = 32 * 32 * 32 * 2
        device.capacity = held[0] + 2.5 * pool  # The keys can double, and then the values cannot.
        with pytest.raises(OutOfMemoryError, match=r"\.1.*gpu_layers below 1, a smaller con"):
            model.logits(random_ids(2100))
        model._engine.seats.give_back()
        assert (device.held_bytes(), host.held_bytes()) == held
        np.testing.assert_array_equal(model.logits(random_ids(1100))[:1024], before)


def test_one_sequence_takes_no_more_cache_than_its_context(path, sides):
    with load(path, context=1100) as model:
        model.logits(random_ids(1100))
    pools = [n // (32 * 32 * 2) for n in sides["fake"].called("allocate") if n < 10**5]
    assert max(pools) == 35


def test_a_failed_plan_gives_back_its_weights_states_and_arena(sides):
    def graph(rows, state):
        x = ir.matmul(ir.input("x", (rows, 8)), ir.constant(np.eye(8)))
        return ir.Graph({"y": x + ir.state(state, [8])})

    device = sides["fake"]
    with runtime.compile(graph(1, "first"), "fake", threads=1) as compiled:
        held = set(device.held)
        device.fault = "compile", 0, OutOfMemoryError
        with pytest.raises(OutOfMemoryError) as error:
            compiled._scheduler.plan("larger", lambda: graph(999, "second"))
        assert set(device.held) == held
        assert compiled(x=np.ones((1, 8)))["y"].sum() == 8
    error.match("compiling")


def test_a_device_that_fails_to_close_leaves_no_other_open(path, sides):
    model = load(path)
    sides["fake"].fault = "close", 0, RuntimeError
    with pytest.raises(BackendError, match="fake backend failed on fake:0 while closing"):
        model.close()
    assert_empty(sides)
    model.close()


def test_a_failure_to_answer_declines_names_the_backend(path, sides):
    sides["fake"].declines = lambda node: node.attrs["absent"]
    with pytest.raises(BackendError, match=r"fake backend.*asked about norm_matmul.*KeyError"):
        load(path)
    assert_empty(sides)


def test_an_attribute_error_does_not_hold_the_buffer_that_caused_it(path, sides):
    with load(path) as model:
        for thing in sides["fake"].held:
            del thing.inner
        del thing
        with pytest.raises(BackendError, match="AttributeError") as error:
            answer(model)
    assert_empty(sides)
    assert error.value.__cause__.name == "inner"


def test_no_room_to_decode_a_weight_is_out_of_memory(tmp_path, sides, monkeypatch):
    def decode(weight):
        raise MemoryError

    monkeypatch.setattr("ferrule.scheduler.scheduler.decode_weight", decode)
    sides["fake"].declines = lambda n: "no" if any(x.dtype.quantized for x in n.inputs) else None
    with pytest.raises(OutOfMemoryError, match=r"decoding blk\.1.*q8_0.*gpu_layers"):
        load(write_llama(tmp_path / "m.gguf", ("q8_0",), text=False))
    assert_empty(sides)


def test_the_callers_own_exception_keeps_its_variables(path, sides):
    def fail(mine):
        raise ValueError

    sides["fake"].fault = "allocate", 0, OutOfMemoryError
    try:
        fail("kept")
    except ValueError as error:
        with pytest.raises(OutOfMemoryError):
            load(path)
        assert error.__traceback__.tb_next.tb_frame.f_locals == {"mine": "kept"}
