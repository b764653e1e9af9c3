"""Each architecture on groups, against one device, and how often its members wait."""

import functools

import numpy as np
import pytest

from benchmarks import synthetic
from ferrule import ir, runtime
from ferrule.engine.cache import CacheLayout
from ferrule.engine.graphs import load_network, step_graph
from ferrule.weights import open_checkpoint
from ferrule_meta.cuts import Ledger
from ferrule_meta.sharding import shard
from tests.kernelkit.gpu_checks import mean_kl
from tests.meta.models import IDS as MANY_IDS
from tests.meta.models import logits
from tests.models.oracles import IDS, saved_oracle
from tests.plugin.fakes import FakeBackend, install, metered_host

PAUSES = {
    "bert": [2, 2],
    "qwen2": [2, 2],
    "qwen3": [2, 2],
    "gemma3_text": [2, 2],
    "gemma4_text": [3, 3, 3, 3, 3],
    "qwen3_5_text": [3, 2, 3],
    "mixtral": [2, 2],
    "qwen3_moe": [2, 2],
    "hy_v3": [2, 2, 2],
    "gpt_oss": [2, 2],
    "gemma4_moe": [2, 3],
    "qwen3_5_moe_text": [3, 2, 3],
}
"""For each layer. A third is for a per-layer input, a lone KV head, or shared key heads."""
SPARSE = "mixtral", "qwen3_moe", "hy_v3", "gpt_oss", "gemma4_moe", "qwen3_5_moe_text"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @functools.cache
    def saved(kind):
        saved_oracle(path := tmp_path_factory.mktemp(kind), kind)
        return path

    return saved


def answer(source, backend="meta", **options):
    """Of a decoder: two chunks that pass the sliding window, and then a token by itself."""
    options = {"threads": 1, "kv_type": "f32", "prefill_chunk": 20, "strict": True, **options}
    with runtime.load(source, backend, **options) as model:
        if source.name.startswith("bert"):
            return model.embed([IDS[:41], IDS[:3]])
        return model.logits(IDS[:41])


def assert_same(actual, expected):
    """Only the order of float32 sums differs."""
    np.testing.assert_allclose(actual, expected, atol=1e-4 * expected.std(), rtol=0)


@pytest.mark.parametrize("kind", PAUSES)
def test_two_and_three_members_equal_one_device(folder, kind):
    """No count of heads divides by three, and one member then has no KV head."""
    expected = answer(folder(kind), "cpu")
    for on_host in ({}, {"n_cpu_moe": 2}, {"n_cpu_moe": 1})[: 3 if kind in SPARSE else 1]:
        for shares in ([1, 1], [1, 3, 2]):
            group = {"devices": ["cpu"] * len(shares), "tensor_split": shares}
            assert_same(answer(folder(kind), **group, **on_host), expected)


@pytest.mark.parametrize("kind", ["gpt_oss", "hy_v3", "qwen3_5_moe_text"])
def test_a_member_with_only_primitives_joins_in(monkeypatch, folder, kind):
    expected = answer(folder(kind), "cpu")
    plain = FakeBackend(lambda node: node.op.decompose and "a composite", name="plain")
    install(monkeypatch, plain, metered_host(), meta=True)
    assert_same(answer(folder(kind), devices=["plain", "host"]), expected)


@pytest.mark.parametrize("kind", PAUSES)
def test_members_pause_two_or_three_times_a_layer(folder, kind):
    network = load_network(open_checkpoint(folder(kind)))
    graph = step_graph(network, CacheLayout(ir.F32, 64), 1, 1)
    ahead = 1 + (kind == "gemma4_text")  # For the embeddings, and for each layer's own.
    routers = sum(node.op is ir.route for node in graph.nodes)
    for alike, more in ((True, 0), (False, routers)):
        shards = shard(graph, Ledger([1, 1]), alike).shards
        assert max(len(own.late) for own in shards) == ahead + sum(PAUSES[kind]) + more


@pytest.mark.parametrize(
    ("size", "kv_type"),
    [("qwen35-tiny", "q8_0"), ("qwen3moe-tiny", "f16"), ("gemma4-tiny", "q4_0")],
)
def test_quantized_weights_and_caches_are_cut_in_whole_blocks(tmp_path, size, kv_type):
    synthetic.write(path := tmp_path / "m.gguf", synthetic.SIZES[size], "Q4_K_M")
    options = {"ids": [id % 320 for id in MANY_IDS], "kv_type": kv_type}
    expected = logits(path, "cpu", **options)
    for members in (2, 3):
        assert mean_kl(expected, logits(path, devices=["cpu"] * members, **options)) < 2e-2


def test_recurrent_states_follow_their_sequences_as_the_pools_grow(folder):
    prompts = [IDS[:length] for length in (33, 1, 9, 20)]
    answers = []
    for options in ({"backend": "cpu"}, {"backend": "meta", "devices": ["cpu"] * 3}):
        with runtime.load(folder("qwen3_5_text"), kv_type="f32", **options) as model:
            results = model.generate_batch(prompts, max_tokens=6, temperature=0, ignore_eos=True)
        answers.append([result.tokens for result in results])
    assert answers[0] == answers[1]
