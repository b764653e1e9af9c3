"""Fitting, on devices that refuse to allocate past their capacity."""

import contextlib
import itertools
import re

import numpy as np
import pytest

from ferrule import OutOfMemoryError, runtime
from ferrule.engine.devices import choose_devices
from ferrule.engine.fit import fit
from ferrule.engine.options import LoadOptions
from ferrule.engine.room import headroom, spare
from ferrule.engine.survey import Survey
from ferrule.scheduler import registry
from ferrule.weights import open_checkpoint
from tests.engine.steps import use_to_the_full
from tests.models.tiny import random_ids, write_llama
from tests.plugin.fakes import MeteredBackend, install, metered_host, without

LAYERS, TRAINED, IDS, MIB = 6, 8192, random_ids(40), 1 << 20
"""A layer has 96 KiB of weights, and 512 KiB of cache for 4,096 tokens."""
QUICK = {"threads": 1, "prefill_chunk": 128}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    file = tmp_path_factory.mktemp("fit") / "m.gguf"
    return write_llama(file, layers=LAYERS, text=False, metadata={"llama.context_length": TRAINED})


@pytest.fixture(scope="module")
def expected(path):
    with runtime.load(path, "cpu", **QUICK) as model:
        return model.logits(IDS)


@pytest.fixture
def measurements(monkeypatch):
    """For each, whether it was of every plan."""
    seen, needs = [], Survey.needs

    def counted(survey, choice, every_plan=True):
        seen.append(every_plan)
        return needs(survey, choice, every_plan)

    monkeypatch.setattr(Survey, "needs", counted)
    return seen


def machine(monkeypatch, *mebibytes, **fields):
    capacity = tuple(int(size * MIB) for size in mebibytes)
    gpus = MeteredBackend(**{"kinds": ({},) * len(capacity), "capacity": capacity, **fields})
    install(monkeypatch, gpus, host := metered_host())
    return gpus, host


@contextlib.contextmanager
def planned(path, backend="fake", **options):
    parsed = LoadOptions(**QUICK | options)
    devices = choose_devices(registry.installed(), backend, parsed)
    fitted = fit(devices, open_checkpoint(path), parsed)
    with contextlib.closing(fitted.scheduler):
        yield fitted


def estimate(path, backend="fake", **options):
    with planned(path, backend, fit=False, **options) as fitted:
        return {need.device: need for need in fitted.needs()}


def chosen(path, backend="fake", **options):
    with planned(path, backend, **options) as fitted:
        fitted.check()
        return fitted.chosen


def survives(path, expected, backend="fake", **options):
    """What a load chose, once it has been used to the full."""
    with runtime.load(path, backend, **QUICK | options) as model:
        use_to_the_full(model, options.get("sequences", 1))
        np.testing.assert_array_equal(model.logits(IDS), expected)
    assert not model.fitted.keys() & options.keys()
    return model.fitted


@pytest.mark.parametrize(
    ("context", "sequences", "kv_type"),
    list(itertools.product([33, 700, 1500], [1, 2, 5], ["f32", "f16", "q8_0"])),
)
def test_what_is_predicted_is_what_is_allocated(monkeypatch, tiny, context, sequences, kv_type):
    gpu, _ = machine(monkeypatch, 100)
    options = {"context": context, "sequences": sequences, "kv_type": kv_type}
    need = estimate(tiny, **options)["fake:0"]
    assert set(gpu.counts()) == {"open", "close"}
    gpu.capacity = need.total + need.moving
    with runtime.load(tiny, "fake", fit=False, **QUICK, **options) as model:
        use_to_the_full(model, sequences)
        assert need.total == pytest.approx(gpu.held_bytes(), rel=0.03)


@pytest.mark.parametrize(
    ("declined", "options"),
    [
        ((), {"devices": ["fake:0", "fake:1"], "n_cpu_ffn": 2, "gpu_layers": 5}),
        (("attention",), {"devices": ["fake:1", "fake:0"], "prefill_chunk": 24}),
        (("attention", "scan"), {"devices": ["fake:0", "fake:1"]}),
    ],
)
def test_the_prediction_holds_on_each_of_several_devices(monkeypatch, path, declined, options):
    gpus, host = machine(monkeypatch, 100, 100, declines=without(*declined).declines)
    options = {"context": 200, "sequences": 3, **options}
    needs = estimate(path, **options)
    with runtime.load(path, **QUICK | options) as model:
        use_to_the_full(model, 3)
        held = {"fake:0": gpus.held_bytes(0), "fake:1": gpus.held_bytes(1)}
        held |= {"host:0": host.held_bytes()} if host.held else {}
    assert {name: need.total for name, need in needs.items()} == pytest.approx(held, rel=0.03)


def test_a_model_that_is_sure_to_fit_is_not_measured(monkeypatch, path, measurements):
    gpu, host = machine(monkeypatch, 1000)
    with runtime.load(path, "fake", **QUICK) as model:
        assert (model.fitted, model.info.context) == ({}, TRAINED)
    assert (measurements, gpu.counts()["open"], host.calls) == ([], 1, [])


@pytest.mark.parametrize(
    ("context", "chunk", "kv_type"),
    [(1 << 20, 1, "f32"), (32, 8192, "q8_0"), (1 << 18, 8192, "f16")],
)
def test_the_quick_bound_passes_nothing_that_does_not_fit(
    monkeypatch, tiny, context, chunk, kv_type
):
    gpu, _ = machine(monkeypatch, 1, declines=lambda node: node.op.decompose and "a composite")
    options = {"context": context, "prefill_chunk": chunk, "kv_type": kv_type}
    need = estimate(tiny, **options)["fake:0"]
    assert need.total > 64 * MIB  # Far more than the bound's constant part.
    gpu.capacity = need.total + need.moving
    assert "gpu_layers" in chosen(tiny, **options)


def test_a_model_that_fits_with_room_is_measured_once(monkeypatch, path, measurements):
    gpu, host = machine(monkeypatch, 20)
    assert chosen(path) == {}
    assert (measurements, gpu.counts()["open"], host.calls) == ([False], 1, [])


def test_the_context_shrinks_first_and_no_more_than_it_must(monkeypatch, path, expected):
    gpus, _ = machine(monkeypatch, 8, 100)
    fitted = survives(path, expected)
    assert list(fitted) == ["context"] and 4096 < fitted["context"] < TRAINED
    assert gpus.counts()["open"] == 1
    assert spare(estimate(path, context=fitted["context"] + 256)["fake:0"]) < 0


@pytest.mark.parametrize(("mebibytes", "sequences"), [(1, 1), (4, 1), (5.5, 1), (7, 2)])
def test_then_as_few_layers_as_must_go_to_the_host(
    monkeypatch, path, expected, mebibytes, sequences
):
    gpu, _ = machine(monkeypatch, mebibytes)
    fitted = survives(path, expected, sequences=sequences)
    assert (list(fitted), fitted["context"]) == (["context", "gpu_layers"], 4096)
    assert gpu.counts()["open"] == 1
    more = {**fitted, "gpu_layers": fitted["gpu_layers"] + 1}
    assert spare(estimate(path, sequences=sequences, **more)["fake:0"]) < 0


def test_a_short_trained_context_is_kept(monkeypatch, tmp_path):
    machine(monkeypatch, 3)
    path = write_llama(tmp_path / "m.gguf", layers=8, metadata={"llama.context_length": 1000})
    assert list(chosen(path)) == ["gpu_layers"]


def test_it_spills_to_as_few_real_gpus_as_it_needs(monkeypatch, path, expected):
    gpus, host = machine(monkeypatch, 5, 99, 10, 99, kinds=({}, {"software": True}, {}, {}))
    assert survives(path, expected) == {"devices": ("fake:2", "fake:0"), "tensor_split": (4, 2)}
    assert (gpus.counts()["open"], host.calls) == (2, [])
    for options in ({"backend": "fake:0"}, {"devices": ["fake"]}):
        assert list(chosen(path, **options)) == ["context", "gpu_layers"]


def test_layers_are_shared_anew_before_any_goes_to_the_host(monkeypatch, path, expected):
    """The head's device also holds the selection, so it has less room than is free."""
    machine(monkeypatch, 4.2, 4.2)
    devices = ["fake:0", "fake:1"]
    fitted = survives(path, expected, devices=devices)
    assert (list(fitted), fitted["tensor_split"]) == (["context", "tensor_split"], (4, 2))
    assert fitted["context"] > 4096  # It takes what room the new shares leave.
    assert list(chosen(path, devices=devices, tensor_split=[1, 1])) == ["context", "gpu_layers"]


@pytest.mark.parametrize("seed", range(12))
def test_a_choice_fits_repeats_and_keeps_what_the_user_set(monkeypatch, path, seed):
    random = np.random.default_rng(seed)
    gpus, host = machine(monkeypatch, *random.uniform(0.5, 7, 3))
    given = {
        "context": 5000,
        "gpu_layers": 3,
        "devices": ["fake:2", "fake:0", "fake:1"],
        "tensor_split": [1, 2, 1],
        "n_cpu_ffn": 3,
        "override": {"attn_q": "fake:1"},
        "sequences": 2,
    }
    given = {name: value for name, value in given.items() if random.random() < 0.35}
    with planned(path, **given) as fitted:
        needs = fitted.needs()
    assert gpus.open_devices == host.open_devices == 0
    assert not fitted.chosen.keys() & given.keys()
    assert fitted.choice.context == given.get("context", fitted.choice.context)
    assert sum(fitted.choice.split.counts) == given.get(
        "gpu_layers", fitted.chosen.get("gpu_layers", LAYERS)
    )
    assert all(spare(need) >= 0 for need in needs) == (not fitted.problem)
    assert list(estimate(path, **given, **fitted.chosen).values()) == needs


def test_when_nothing_fits_it_says_how_much_is_missing_where(monkeypatch, path):
    gpu, host = machine(monkeypatch, 4)
    options = {"context": 6000, "gpu_layers": 5, "sequences": 2}
    with pytest.raises(OutOfMemoryError, match=r"2 sequences of 6,000.*gpu_layers below 5") as e:
        runtime.load(path, "fake", **QUICK, **options)
    assert set(gpu.counts()) == set(host.counts()) == {"open", "close"}
    assert gpu.open_devices == host.open_devices == 0
    ((device, missing),) = re.findall(r"(\S+) lacks ([0-9,]+) bytes", str(e.value))
    need = estimate(path, **options)["fake:0"]
    assert device == "fake:0"
    assert int(missing.replace(",", "")) == need.total + headroom(need) - 4 * MIB
    runtime.load(path, "fake", fit=False, **QUICK, **options).close()


def test_with_no_host_no_layer_can_move(monkeypatch, path):
    install(monkeypatch, MeteredBackend(kinds=({}, {}), capacity=2 * MIB))
    with pytest.raises(OutOfMemoryError, match=r"fake:. lacks"):
        runtime.load(path, "fake", **QUICK)


def test_the_hosts_weights_may_be_paged_and_its_cache_may_not(monkeypatch, path):
    install(monkeypatch, host := metered_host())
    need = estimate(path, "host", context=4096)["host:0"]
    host.capacity = (need.states + need.working + need.moving) * 16 // 15 + need.weights // 2
    assert chosen(path, "host") == {"context": 4096}
    assert spare(estimate(path, "host", context=4096)["host:0"]) < 0
    host.capacity -= need.weights
    with pytest.raises(OutOfMemoryError, match="host:0 lacks"):
        chosen(path, "host")


def test_paged_weights_cost_no_context_when_the_cache_is_elsewhere(monkeypatch, path):
    _, host = machine(monkeypatch, 100)
    need = estimate(path, n_cpu_ffn=LAYERS)["host:0"]
    host.capacity = need.total + need.moving - need.weights // 2
    assert chosen(path, n_cpu_ffn=LAYERS) == {}


def test_weights_that_a_device_decodes_count_as_decoded(monkeypatch, tmp_path):
    path = write_llama(tmp_path / "m.gguf", ("q4_0",), layers=LAYERS, width=256, text=False)
    machine(monkeypatch, 8)
    assert chosen(path, context=64) == {}
    machine(
        monkeypatch, 8, declines=lambda n: any(x.dtype.quantized for x in n.inputs) * "no" or None
    )
    with runtime.load(path, "fake", context=64, **QUICK) as model:
        use_to_the_full(model)
    assert 0 < model.fitted["gpu_layers"] < LAYERS


def test_a_drafter_is_counted_at_each_context(monkeypatch, path, tmp_path):
    machine(monkeypatch, 12)
    short = {"llama.context_length": 8}
    draft = write_llama(tmp_path / "draft.gguf", layers=4, text=False, metadata=short)
    assert chosen(path) == {}
    context = chosen(path, draft=draft)["context"]
    for tokens, fits in ((context, True), (context + 256, False)):
        assert (spare(estimate(path, context=tokens, draft=draft)["fake:0"]) >= 0) == fits


def test_a_deep_model_takes_few_measurements(monkeypatch, tmp_path, measurements):
    metadata = {"llama.context_length": 131072}
    path = write_llama(tmp_path / "m.gguf", layers=80, text=False, metadata=metadata)
    machine(monkeypatch, 20, 12)
    assert 30 < chosen(path)["gpu_layers"] < 50
    assert len(measurements) <= 5 and sum(measurements) <= 1


def test_the_cache_stops_at_one_context_and_at_all_the_sequences(tiny):
    with runtime.load(tiny, "cpu", context=1100, sequences=3, **QUICK) as model:
        sizes, grow = [], model._engine.scheduler.grow
        model._engine.scheduler.grow = lambda dim, n, wary: sizes.append(n) or grow(dim, n, wary)
        use_to_the_full(model, 4)
    assert sizes == [35, 70, 105, 210]
