"""Layer splits and overrides. Fake devices run the CPU's kernels, so all must give its bits."""

import math

import numpy as np
import pytest

from ferrule import BackendError, InputError, runtime
from tests.engine.test_offload import layers_on
from tests.models.tiny import random_ids, write_llama
from tests.plugin.fakes import FakeBackend, MeteredBackend, install, metered_host

LAYERS, WIDTH, IDS = 6, 64, random_ids(40)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    tensors = {"output.weight": None, "blk.1.ffn_down.bias": np.full(WIDTH, 0.1, "f4")}
    return write_llama(tmp_path_factory.mktemp("split") / "m.gguf", layers=LAYERS, tensors=tensors)


@pytest.fixture(scope="module")
def expected(path):
    with runtime.load(path, "cpu", threads=1) as model:
        return model.logits(IDS), model.generate(IDS, max_tokens=5, temperature=0).tokens


@pytest.fixture
def sides(monkeypatch):
    sides = {
        "a": FakeBackend(name="a", kinds=({"memory": 1 << 30},)),
        "b": FakeBackend(name="b", kinds=({"memory": 2 << 30},)),
        "c": FakeBackend(name="c", kinds=({"memory": 3 << 30},)),
        "main": FakeBackend(name="main", kinds=({"host": True},)),
    }
    install(monkeypatch, *sides.values())
    return sides


def check(path, expected, **options):
    with runtime.load(path, threads=1, strict=True, **options) as model:
        np.testing.assert_array_equal(model.logits(IDS), expected[0])
        assert model.generate(IDS, max_tokens=5, temperature=0).tokens == expected[1]
    assert model.fitted == {}
    return model


def names_on(backend):
    return {weight.name for weight, _ in backend.called("upload")}


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({"devices": ["a", "b:0", "c"]}, "abbccc"),
        ({"devices": ["b", "a"], "backend": "a"}, "bbbbaa"),
        ({"devices": ("a", "b", "c"), "tensor_split": [4, 1, 1]}, "aaaabc"),
        ({"devices": ["a", "b", "c"], "tensor_split": np.array([0.5, 0.5, 0])}, "aaabbb"),
        ({"devices": ["a", "b"], "gpu_layers": 3}, "mmmabb"),
        ({"devices": ["a", "b"], "gpu_layers": 4, "tensor_split": [3, 1]}, "mmaaab"),
        ({"devices": ["a", "b"], "gpu_layers": 0}, "mmmmmm"),
        ({"devices": ["b", "host"], "fit": False}, "bbbbmm"),
    ],
)
def test_layers_go_to_the_devices_in_order(path, expected, sides, options, layers):
    check(path, expected, **options)
    for name, side in sides.items():
        assert layers_on(side) == [at for at, letter in enumerate(layers) if letter == name[0]]
        assert ("output_norm.weight" in names_on(side)) == (layers[-1] == name[0])


def test_shares_follow_what_is_free_and_not_what_there_is(path, expected, monkeypatch):
    backend = MeteredBackend(kinds=({}, {}), capacity=(500 << 20, 100 << 20))
    install(monkeypatch, backend)
    ops = check(path, expected, devices=["fake:0", "fake:1"]).placement.ops
    assert ops == check(path, expected, backend="fake", tensor_split=[5, 1]).placement.ops
    assert ops != check(path, expected, backend="fake", tensor_split=[1, 1]).placement.ops


@pytest.mark.parametrize("count", [1, 2, 10**30])
def test_n_cpu_ffn_keeps_whole_feed_forwards_on_the_host(path, expected, sides, count):
    check(path, expected, devices=["a", "b"], n_cpu_ffn=count)
    kept = range(min(count, LAYERS))
    names = {f"blk.{n}.ffn_{part}.weight" for n in kept for part in ("norm", "gate", "up", "down")}
    names |= {"blk.1.ffn_down.bias"} if count > 1 else set()
    assert names_on(sides["main"]) == names
    assert not names & (names_on(sides["a"]) | names_on(sides["b"]))
    programs = [program.graph for (program,) in sides["main"].called("compile")]
    assert [node.op.name for node in programs[0].nodes] == ["norm_glu", "matmul_add"]
    assert all(len(graph.inputs) == len(graph.outputs) == 1 for graph in programs)


def test_the_first_match_wins_and_an_override_comes_before_n_cpu_ffn(path, expected, sides):
    override = {r"0\.ffn_up": "b", "ffn_up": "c:0", r"^token_embd|5\.attn_k": "host"}
    check(path, expected, backend="a", override=override, n_cpu_ffn=1, gpu_layers=LAYERS)
    assert names_on(sides["b"]) == {"blk.0.ffn_up.weight"}
    assert names_on(sides["c"]) == {f"blk.{n}.ffn_up.weight" for n in range(1, LAYERS)}
    kept = ["token_embd", "blk.5.attn_k", "blk.0.ffn_norm", "blk.0.ffn_gate", "blk.0.ffn_down"]
    assert {name for name in names_on(sides["main"]) if name} == {f"{x}.weight" for x in kept}


def test_an_override_can_bring_weights_back_from_the_host(path, expected, sides):
    check(path, expected, backend="a", gpu_layers=0, override={"ffn_": "a"})
    assert {name.split(".")[2][:4] for name in names_on(sides["a"])} == {"ffn_"}


BAD = {
    "devices": ["a", [], [1], [""], ["a+"], {"a"}, ["a", "a:0"]],
    "tensor_split": [1, "1", [], [0], [-1], [math.nan], [math.inf], [10**400], [True], [1, 1]],
    "n_cpu_ffn": [-1, 1.5, True],
    "override": ["ffn=host", [("ffn", "host")], {1: "host"}, {"ffn": None}, {"(": "host"}],
    "sequences": [0, 1025],
    "fit": ["yes"],
}


@pytest.mark.parametrize("name", BAD)
def test_bad_options_are_refused_before_the_file_is_looked_for(sides, name):
    for value in BAD[name]:
        with pytest.raises(InputError, match=name):
            runtime.load("absent.gguf", "a", **{name: value})


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"backend": "c", "devices": ["a", "b"]}, InputError, "devices has none of it"),
        ({"backend": "d", "devices": ["a", "b"]}, BackendError, "No backend named 'd'"),
        ({"devices": ["a", "b:1"]}, BackendError, "no device b:1"),
        ({"devices": ["a+b"]}, BackendError, "one device of several"),
        ({"devices": ["a", "b"], "tensor_split": [1]}, InputError, "each of a:0, b:0, and it has"),
        ({"override": {"ffn": "d"}}, BackendError, "No backend named 'd'"),
        ({"override": {"ffn": "a", "exps": "a"}}, InputError, "'exps' matches none"),
    ],
)
def test_options_that_disagree_with_the_devices_or_the_model(path, sides, options, error, cause):
    with pytest.raises(error, match=cause):
        runtime.load(path, **options)


def test_a_fallback_from_either_device_goes_to_the_host(path, expected, monkeypatch):
    device = MeteredBackend(lambda n: "no" if n.op.name == "cos" else None, kinds=({}, {}))
    install(monkeypatch, device, metered_host())
    with runtime.load(path, devices=["fake:0", "fake:1"], threads=1) as model:
        np.testing.assert_array_equal(model.logits(IDS), expected[0])
        assert set(model.placement.ops) == {"fake:0", "fake:1", "host:0"}
    assert device.open_devices == 0
