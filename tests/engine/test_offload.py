"""`gpu_layers`. The fake devices run the CPU's kernels, so any split must give the CPU's bits."""

import numpy as np
import pytest

from ferrule import BackendError, runtime
from ferrule.engine.selection import CANDIDATES
from tests.models.tiny import VOCABULARY, random_ids, write_llama
from tests.plugin.fakes import FakeBackend, MeteredBackend, install, metered_host, without

LAYERS, WIDTH, IDS = 4, 64, random_ids(40)


@pytest.fixture(scope="module", params=["tied", "untied"])
def path(request, tmp_path_factory):
    tensors = {"output.weight": None} if request.param == "tied" else {}
    return write_llama(tmp_path_factory.mktemp("offload") / "m.gguf", layers=4, tensors=tensors)


@pytest.fixture(scope="module")
def expected(path):
    with runtime.load(path, "cpu", threads=1) as model:
        return model.logits(IDS), model.generate(IDS, max_tokens=5, temperature=0).tokens


def load(path, **options):
    return runtime.load(path, "fake", threads=1, **options)


def layers_on(backend):
    """By its weights and by its caches, which must agree."""
    names = [weight.name for weight, _ in backend.called("upload")]
    states = [name for (program,) in backend.called("compile") for name in program.graph.states]
    layers = {int(name.split(".")[1]) for name in names if name.startswith("blk.")}
    assert layers == {int(name.split(".")[1]) for name in states}
    return sorted(layers)


@pytest.mark.parametrize("gpu_layers", [0, 1, 2, 3, 4, 99, 10**30, np.int8(2), None])
def test_the_last_layers_and_the_head_go_to_the_device(monkeypatch, path, expected, gpu_layers):
    device, host = FakeBackend(), FakeBackend(name="host", kinds=({"host": True},))
    install(monkeypatch, device, host)
    with load(path, gpu_layers=gpu_layers, strict=True) as model:
        np.testing.assert_array_equal(model.logits(IDS), expected[0])
        assert model.generate(IDS, max_tokens=5, temperature=0).tokens == expected[1]
    assert model.placement.fallbacks == model.placement.decomposed == ()
    first = 0 if gpu_layers is None else max(LAYERS - gpu_layers, 0)
    assert (layers_on(host), layers_on(device)) == ([*range(first)], [*range(first, LAYERS)])
    assert (bool(host.calls), bool(device.calls)) == (first > 0, first < LAYERS)
    vocabulary = [
        [matrix for weight, matrix in side.called("upload") if weight.shape == (VOCABULARY, WIDTH)]
        for side in (host, device)
    ]
    if 0 < first < LAYERS:  # A table to look up in on the host, and a matrix on the device.
        assert vocabulary == [[False], [True]]


@pytest.mark.parametrize("tokens", [1, 7, 40])
def test_half_and_half_is_two_stages(monkeypatch, path, tokens):
    device, host = MeteredBackend(), metered_host()
    install(monkeypatch, device, host)
    with load(path, gpu_layers=2) as model:
        model.generate(IDS[:tokens], max_tokens=1)
    assert device.counts()["run"] == host.counts()["run"] == 1
    # The hidden state and the rotary tables cross; then only the candidates come back.
    assert sorted(host.called("read")) == [tokens * 16 * 4] * 2 + [tokens * WIDTH * 4]
    assert device.called("read") == [CANDIDATES * 4] * 2


def test_one_device_writes_runs_once_and_reads(monkeypatch, path):
    device = MeteredBackend()
    install(monkeypatch, device)
    with load(path) as model:
        device.calls.clear()
        model.generate([1], max_tokens=1)
    assert [method for method, _ in device.calls] == [
        "write",
        "run",
        "read",
        "read",
        "close",
    ]


def test_each_side_fuses_and_decomposes_for_itself(monkeypatch, path, expected):
    device = FakeBackend(lambda node: node.op.decompose and "a composite")
    host = FakeBackend(name="host", kinds=({"host": True},))
    install(monkeypatch, device, host)
    with load(path, gpu_layers=1, strict=True, kv_type="f16") as model:
        assert (len(host.called("compile")), len(device.called("compile"))) == (2, 2)
        np.testing.assert_allclose(model.logits(IDS), expected[0], atol=5e-3)
    ops = [node.op.name for node in host.called("compile")[0][0].graph.nodes]
    assert [ops.count(op) for op in ("norm_matmul", "norm_glu", "attention")] == [3, 3, 3]
    assert runtime.Remark("attention", "a composite", 1) in model.placement.decomposed


def test_strict_minds_only_the_layers_on_the_device(monkeypatch, path):
    install(monkeypatch, without("attention", "scan"), metered_host())
    load(path, gpu_layers=0, strict=True).close()
    with pytest.raises(BackendError, match="strict=True"):
        load(path, gpu_layers=1, strict=True)
    with load(path, gpu_layers=1) as model:
        counts = {remark.op: remark.count for remark in model.placement.fallbacks}
    assert counts == {"rope_write": 1, "cache_write": 1, "attention": 1}


def test_a_cache_that_only_prefill_cannot_use_moves_for_every_plan(monkeypatch, path, expected):
    def declines(node):
        batched = node.op.updates and node.inputs[1].type.bounds[0] > 1
        return "one token at a time" if batched else None

    install(monkeypatch, FakeBackend(declines), metered_host())
    with load(path) as model:
        assert list(model.placement.ops) == ["fake:0", "host:0"]
        assert all("one token at a time" in remark.reason for remark in model.placement.fallbacks)
        assert model.generate(IDS, max_tokens=5, temperature=0).tokens == expected[1]


def test_it_changes_nothing_on_the_host(path, expected):
    with runtime.load(path, "cpu", threads=1, gpu_layers=2) as model:
        assert list(model.placement.ops) == ["cpu:0"]
        np.testing.assert_array_equal(model.logits(IDS), expected[0])
