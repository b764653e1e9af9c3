"""Gemma 4 against transformers, from files that Ferrule had no part in writing."""

import numpy as np
import pytest

from ferrule import ModelError, ir, runtime
from ferrule.compiler.prune import prune_rows
from ferrule.engine.cache import CacheLayout
from ferrule.engine.graphs import load_network, step_graph
from ferrule.weights import open_checkpoint
from ferrule_cpu.backend import CpuBackend
from tests.models.gemma4_files import write_gemma4
from tests.models.oracles import IDS, assert_logits, saved_oracle
from tests.plugin.fakes import FakeBackend, install

GEMMA4 = "gemma4_text"
VARIANTS = {
    "as E2B": {},
    "tied, with no cap": {"tie_word_embeddings": True, "final_logit_softcapping": None},
    "real head sizes": {"head_dim": 256, "global_head_dim": 512},
}


@pytest.mark.parametrize("changes", VARIANTS.values(), ids=VARIANTS)
def test_logits(tmp_path, changes):
    expected = saved_oracle(tmp_path, GEMMA4, **changes)
    assert_logits(write_gemma4(tmp_path), expected, "cpu")


def test_a_prompt_gives_the_token_that_its_last_logits_do(tmp_path):
    expected = saved_oracle(tmp_path, GEMMA4)
    with runtime.load(write_gemma4(tmp_path), "cpu", kv_type="f32") as model:
        for length in (3, 20, 70):
            result = model.generate(IDS[:length], max_tokens=1, temperature=0)
            assert result.tokens == [expected[length - 1].argmax()]


def test_layers_that_share_a_cache_have_none_and_skip_the_prompt(tmp_path):
    saved_oracle(tmp_path, GEMMA4)
    network = load_network(open_checkpoint(write_gemma4(tmp_path)))
    graph = prune_rows(step_graph(network, CacheLayout(ir.F16, 64), 32, 1))
    assert len(graph.states) == 2 * 3
    rows = [node.outputs[0].type.bounds[0] for node in graph.nodes if node.op is ir.attention]
    assert rows == [32, 32, 1, 1, 1]


def test_spare_keys_and_values_of_a_sharing_layer_change_nothing(tmp_path):
    expected = saved_oracle(tmp_path, GEMMA4)
    shapes = {"attn_k": (32, 48), "attn_v": (32, 48), "attn_k_norm": (16,)}
    spare = {f"blk.3.{name}.weight": np.ones(shape, "f4") for name, shape in shapes.items()}
    assert_logits(write_gemma4(tmp_path, spare), expected, "cpu")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"expert_count": 8}, "no gemma4.expert_used_count"),
        ({"shared_kv_layers": 4}, "layer 1 shares a cache, and none of its kind has one"),
        ({"head_count_kv": [2, 2, 1, 2, 2]}, "blk.2.attn_k.weight has shape"),
        ({"sliding_window_pattern": [True]}, "needs 5 flags"),
        ({"tensors": {"per_layer_token_embd.weight": None}}, "no tensor per_layer_token_embd"),
        ({"tensors": {"blk.2.proj.weight": np.ones((48, 7), "f4")}}, "blk.2.proj.weight has shape"),
    ],
)
def test_a_broken_file_is_refused_by_name(tmp_path, changes, message):
    saved_oracle(tmp_path, GEMMA4)
    with pytest.raises(ModelError, match=message):
        runtime.load(write_gemma4(tmp_path, **changes), "cpu")


def test_the_table_of_per_layer_embeddings_stays_on_the_host(tmp_path, monkeypatch):
    expected = saved_oracle(tmp_path, GEMMA4)
    install(monkeypatch, backend := FakeBackend(), CpuBackend())
    assert_logits(write_gemma4(tmp_path), expected, "fake")
    uploaded = {weight.name for weight, _ in backend.called("upload")}
    assert "per_layer_model_proj.weight" in uploaded
    assert "per_layer_token_embd.weight" not in uploaded
