"""Experts on the host. Fake devices run the CPU's kernels, so any split gives its bits."""

import re

import numpy as np
import pytest

from benchmarks import synthetic
from ferrule import InputError, runtime
from tests.engine.steps import use_to_the_full
from tests.engine.test_fit import IDS, QUICK, estimate, machine, survives
from tests.plugin.fakes import FakeBackend, install

LAYERS = 2


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    file = tmp_path_factory.mktemp("experts") / "m.gguf"
    synthetic.write(file, synthetic.SIZES["qwen3moe-tiny"], "Q4_K_M")
    return file


@pytest.fixture(scope="module")
def expected(path):
    with runtime.load(path, "cpu", **QUICK) as model:
        return model.logits(IDS)


def layers_with(backend, pattern):
    names = (weight.name for weight, _ in backend.called("upload"))
    return sorted({int(name.split(".")[1]) for name in names if re.search(pattern, name)})


@pytest.mark.parametrize("count", [0, 1, 2, 99])
def test_the_first_layers_experts_stay_on_the_host(monkeypatch, path, expected, count):
    gpu, host = FakeBackend(), FakeBackend(name="host", kinds=({"host": True},))
    install(monkeypatch, gpu, host)
    with runtime.load(path, "fake", n_cpu_moe=count, context=64, strict=True, **QUICK) as model:
        np.testing.assert_array_equal(model.logits(IDS), expected)
    moved = min(count, LAYERS)
    assert layers_with(host, "^blk") == layers_with(host, "_exps") == [*range(moved)]
    assert layers_with(gpu, "_exps") == [*range(moved, LAYERS)]
    assert layers_with(gpu, "ffn_gate_inp") == layers_with(gpu, "attn_q") == [*range(LAYERS)]


def test_a_dense_model_has_none_to_move(tiny):
    with pytest.raises(InputError, match="n_cpu_moe is set, and this model has no experts"):
        runtime.load(tiny, "cpu", n_cpu_moe=1)


def test_a_fit_moves_experts_before_it_moves_layers(monkeypatch, path, expected):
    gpu, _ = machine(monkeypatch, 100)
    whole = estimate(path, context=64)["fake:0"]
    steps = []
    for capacity in range(whole.total + whole.moving + (2 << 20), 0, -(1 << 19)):
        gpu.capacity = capacity
        fitted = survives(path, expected, context=64)
        steps.append((fitted.get("n_cpu_moe", 0), fitted.get("gpu_layers", LAYERS)))
        if "gpu_layers" in fitted:
            break
    assert list(dict.fromkeys(steps))[:-1] == [(0, LAYERS), (1, LAYERS), (2, LAYERS)]


@pytest.mark.parametrize(
    ("name", "options"), [("qwen35", {}), ("gemma4", {}), ("qwen3moe", {"n_cpu_moe": 1})]
)
def test_what_is_predicted_is_what_is_allocated(monkeypatch, tmp_path, name, options):
    synthetic.write(path := tmp_path / "m.gguf", synthetic.SIZES[f"{name}-tiny"], "Q4_K_M")
    gpu, _ = machine(monkeypatch, 100)
    options = {"context": 300, "sequences": 2, **options}
    need = estimate(path, **options)["fake:0"]
    with runtime.load(path, "fake", fit=False, **QUICK, **options) as model:
        use_to_the_full(model, 2)
        assert need.total == pytest.approx(gpu.held_bytes(), rel=0.03)


def test_n_cpu_ffn_is_for_dense_layers(monkeypatch, path, tmp_path):
    host = FakeBackend(name="host", kinds=({"host": True},))
    install(monkeypatch, FakeBackend(), host)
    with pytest.raises(InputError, match=r"no dense feed-forward\. Try n_cpu_moe"):
        runtime.load(path, "fake", n_cpu_ffn=1)
    synthetic.write(dense := tmp_path / "m.gguf", synthetic.SIZES["qwen35-tiny"], "Q4_K_M")
    runtime.load(dense, "fake", n_cpu_ffn=1, context=64, **QUICK).close()
    ops = [node.op.name for node in host.called("compile")[0][0].graph.nodes]
    assert ops == ["norm_glu", "matmul_add"]


@pytest.mark.parametrize("op", ["glu", "expert_matmul", "rms_norm", "rope", "cache_write", "route"])
def test_an_op_that_is_switched_off_runs_in_no_fusion(monkeypatch, path, op):
    holders = {
        "glu": {"expert_glu"},
        "expert_matmul": {"expert_glu"},
        "rms_norm": {"norm_matmul"},
        "rope": {"rope_write"},
        "cache_write": {"rope_write"},
    }.get(op, set())

    def ops(**options):
        install(monkeypatch, device := FakeBackend())
        runtime.load(path, "fake", context=64, strict=True, **QUICK, **options).close()
        return {node.op.name for node in device.called("compile")[0][0].graph.nodes}

    assert ops() - ops(unfused=[op]) - {op} == holders
    assert op not in ops(unfused=[op])
