"""Whole models on groups, against one device."""

import numpy as np
import pytest

from ferrule import BackendError, InputError, ir, runtime
from ferrule_cpu import backend as cpu
from ferrule_meta import threads
from tests.kernelkit.gpu_checks import mean_kl
from tests.meta.models import IDS, assert_close, logits, write_heads
from tests.models.tiny import VOCABULARY, random_ids
from tests.opencl.setups import QUICK_POCL
from tests.plugin.fakes import FakeBackend, install, metered_host, without
from tests.text.vocabularies import SMOLLM

SHARES = [1, 1], [3, 1], [0, 1], [1, 1, 1], [1, 5, 2], [1, 1, 1, 1], [4, 0, 1, 2]


@pytest.mark.parametrize(
    ("heads", "kv_heads"), [(1, 1), (2, 2), (3, 1), (4, 2), (5, 5), (6, 2), (9, 3), (14, 7), (8, 4)]
)
def test_any_heads_on_any_members(tmp_path, heads, kv_heads):
    more = {"tied": heads % 2, "biased": heads % 3 == 0, "head_dim": 16, "hidden": 50 + heads}
    path = write_heads(tmp_path / "m.gguf", heads, kv_heads, **more)
    expected = logits(path, "cpu")
    for at, shares in enumerate(SHARES):
        on_host = [{}, {"n_cpu_ffn": 1}, {"gpu_layers": 1}][(at + heads) % 3]
        actual = logits(path, devices=["cpu"] * len(shares), tensor_split=shares, **on_host)
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("kind", "heads", "kv_heads"),
    [("q4_k", 24, 6), ("q6_k", 8, 4), ("q8_0", 3, 3), ("nvfp4", 6, 6)],
)
def test_cuts_keep_blocks_whole(tmp_path, kind, heads, kv_heads):
    path = write_heads(tmp_path / "m.gguf", heads, kv_heads, kind=kind, width=256, hidden=1280)
    expected = logits(path, "cpu", kv_type="q8_0")
    for shares in ([1, 1], [2, 1, 4]):
        actual = logits(path, devices=["cpu"] * len(shares), tensor_split=shares, kv_type="q8_0")
        assert mean_kl(expected, actual) < 2e-2


@pytest.mark.parametrize(
    ("devices", "options"),
    [
        (["vulkan:0", "opencl:0"], {}),
        (["opencl", "cpu", "vulkan"], {"tensor_split": [1, 2, 1], "n_cpu_ffn": 1}),
        pytest.param(
            ["sycl", "vulkan", "cpu", "opencl"], {"gpu_layers": 1}, marks=pytest.mark.slow
        ),
    ],
)
def test_mixed_backends(monkeypatch, path, devices, options):
    for name, value in QUICK_POCL.items():
        monkeypatch.setenv(name, value)
    with runtime.load(
        path, "meta", devices=devices, kv_type="f32", prefill_chunk=40, strict=True, **options
    ) as model:
        assert_close(model.logits(IDS), logits(path, "cpu"))
    assert set(model.placement.ops) == {f"{name.removesuffix(':0')}:0" for name in devices}
    assert not model.placement.decomposed


@pytest.mark.parametrize(
    "options",
    [
        {"devices": ["cpu"] * 2},
        {"devices": ["cpu"] * 3, "tensor_split": [3, 1, 2], "n_cpu_ffn": 4},
        {"devices": ["cpu"] * 4},
        pytest.param({"devices": ["vulkan:0", "opencl:0"]}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_smollm2_with_a_quantized_cache(options):
    quantized = {"quantize": "q8_0", "kv_type": "q8_0", "threads": 2}
    with runtime.load(SMOLLM, "cpu", **quantized) as model:
        ids = model.tokenize(__doc__ + " The sky is blue because air scatters short waves." * 4)[
            :41
        ]
        expected = model.logits(ids)
    actual = logits(SMOLLM, ids=ids, **quantized, **options)
    assert mean_kl(expected, actual) < 2e-2
    assert mean_kl(expected[-1:], actual[-1:]) < 2e-2


def pair(monkeypatch):
    members = FakeBackend(name="a"), FakeBackend(name="b")
    install(monkeypatch, *members, metered_host(), meta=True)
    return members


def uploaded(member, prefix):
    weights = (weight for weight, _ in member.called("upload"))
    return sum(weight.nbytes for weight in weights if weight.name.startswith(prefix))


@pytest.mark.parametrize("heads", [None, (4, 1), (9, 3), (8, 8)], ids=str)
def test_two_equal_members_each_hold_half(monkeypatch, tmp_path, heads):
    source, options = SMOLLM, {"quantize": "q8_0"}
    if heads:
        source, options = write_heads(tmp_path / "m.gguf", *heads, layers=4, tied=True), {}
    members = pair(monkeypatch)
    with runtime.load(source, "meta", devices=["a", "b"], **options) as model:
        model.logits(IDS)
    for prefix in ("blk.", "token_embd."):  # The table is looked up in, and is the head too.
        whole = sum(x.nbytes for name, x in model.info.tensors.items() if name.startswith(prefix))
        assert all(0.45 <= uploaded(member, prefix) / whole <= 0.55 for member in members)


def test_a_step_has_two_exchanges_a_layer_and_one_for_the_embedding(monkeypatch, tmp_path):
    sent, send = [], threads._Link.send
    monkeypatch.setattr(
        threads._Link, "send", lambda link, *args: sent.append(args[-1].shape) or send(link, *args)
    )
    path = write_heads(tmp_path / "m.gguf", 4, 2, layers=3, biased=True)
    members = pair(monkeypatch)
    with runtime.load(path, "meta", devices=["a", "b"]) as model:
        model.logits(IDS[:5])
        assert sent == [(5, 64)] * 2 * (2 * 3 + 1)
        sent.clear()
        model.generate([1], max_tokens=1)
        assert sent == [(1, 64)] * 2 * (2 * 3 + 1) + [(1, VOCABULARY // 2)]
    for member in members:
        states = [x for (p,) in member.called("compile") for x in p.graph.states.values()]
        assert {state.shape[1] for state in states} == {1}


def test_a_batch_that_outgrows_the_cache(path):
    prompts = [random_ids(length, seed=length) for length in (700, 3, 400)]
    answers = []
    for options in ({"backend": "cpu"}, {"backend": "meta", "devices": ["cpu"] * 3}):
        with runtime.load(path, kv_type="f32", **options) as model:
            results = model.generate_batch(prompts, max_tokens=6, temperature=0, ignore_eos=True)
        answers.append([result.tokens for result in results])
    assert answers[0] == answers[1]


def test_a_deterministic_row_has_the_same_bits_in_any_chunk(path):
    options = {"devices": ["cpu"] * 3, "deterministic": True}
    assert len({logits(path, prefill_chunk=n, **options).tobytes() for n in (1, 7, 64)}) == 1


def test_each_member_fuses_and_decomposes_for_itself(monkeypatch, path):
    expected = logits(path, "cpu")
    plain = FakeBackend(lambda node: node.op.decompose and "a composite", name="plain")
    fast = FakeBackend()
    install(monkeypatch, plain, fast, metered_host(), meta=True)
    with runtime.load(path, "meta", devices=["fake", "plain"], kv_type="f32", strict=True) as model:
        assert_close(model.logits(IDS), expected)
    assert runtime.Remark("attention", "a composite", 2) in model.placement.decomposed
    ops = {node.op.name for (program,) in fast.called("compile") for node in program.graph.nodes}
    assert ops >= {"norm_matmul", "norm_glu", "matmul_add", "rope_write", "attention"}


def test_what_a_member_cannot_do_at_all_falls_back(monkeypatch, path):
    expected = logits(path, "cpu")
    install(monkeypatch, without("cos"), metered_host(), meta=True)
    options = {"devices": ["host", "fake"], "kv_type": "f32"}
    with runtime.load(path, "meta", **options) as model:
        assert_close(model.logits(IDS), expected)
    assert model.placement.fallbacks == (
        runtime.Remark("cos", "fake:0 declines cos: no kernel", 1),
    )
    with pytest.raises(BackendError, match="strict=True"):
        runtime.load(path, "meta", strict=True, **options)


@pytest.mark.parametrize(("threads", "each"), [(None, 3), (1, 1), (2, 1), (9, 4)])
def test_members_on_the_cpu_divide_its_threads(monkeypatch, path, threads, each):
    counts, device = [], cpu.CpuDevice
    monkeypatch.setattr(cpu.system, "default_threads", lambda: 6)
    monkeypatch.setattr(cpu, "CpuDevice", lambda *args: counts.append(args[1]) or device(*args))
    runtime.load(path, "meta", devices=["cpu", "cpu:0"], threads=threads).close()
    assert counts == [each, each]


def test_by_default_it_takes_the_best_backends_gpus(monkeypatch, path):
    kinds = {"priority": 2}, {"priority": 1}, {"priority": 2}
    install(monkeypatch, FakeBackend(kinds=kinds), metered_host(), meta=True)
    for devices in (None, ["fake", "fake"]):
        with runtime.load(path, "meta", devices=devices) as model:
            assert list(model.placement.ops) == ["fake:0", "fake:2"]


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"devices": ["cpu", "cpu:7"]}, BackendError, "no device cpu:7"),
        ({"devices": ["cpu", "nothing"]}, BackendError, "No backend named 'nothing'"),
        ({"devices": ["cpu", "meta"]}, InputError, "cannot be a member"),
        ({"devices": ["cpu", "cpu"], "tensor_split": [1, 2, 3]}, InputError, "3 shares"),
        ({"devices": ["cpu", "cpu"], "tensor_split": [0, 0]}, InputError, "tensor_split"),
        ({"devices": ["cpu"] * 1000}, InputError, "at most|devices"),
    ],
)
def test_bad_groups_are_refused(path, options, error, cause):
    with pytest.raises(error, match=cause):
        runtime.load(path, "meta", **options)


def test_a_users_own_graph_may_be_compiled_on_a_group():
    w = np.random.default_rng(0).normal(size=(6, 4))
    graph = ir.Graph({"y": ir.matmul(ir.input("x", [4]), ir.constant(w))})
    with runtime.compile(graph, "meta") as run:
        np.testing.assert_allclose(run(x=[1, 2, 3, 4])["y"], w @ [1, 2, 3, 4], atol=1e-5)
