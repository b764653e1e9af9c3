"""Files with a scale beside each matrix, against transformers with the scales multiplied in."""

import functools
import re
from collections import Counter

import gguf
import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from ferrule import ModelError
from ferrule.compiler.fuse import fuse
from ferrule.engine.graphs import trace_network
from ferrule.weights import open_checkpoint
from ferrule_meta.cuts import Ledger
from ferrule_meta.sharding import shard
from tests.cli.conftest import ferrule  # noqa: F401
from tests.kernelkit.gpu_checks import mean_kl
from tests.meta.models import IDS, assert_close, logits
from tests.models.tiny import VOCABULARY, write_llama

WIDTH, HEAD_DIM, LAYERS = 128, 64, 2
NVFP4 = gguf.GGMLQuantizationType.NVFP4
ONE = np.float32([1])

MATRICES = {"output": "lm_head"}
NORMS = {"output_norm": "model.norm"}
for at in range(LAYERS):
    ours, theirs = f"blk.{at}", f"model.layers.{at}"
    for part in ("q", "k", "v", "output"):
        MATRICES[f"{ours}.attn_{part}"] = f"{theirs}.self_attn.{part[0]}_proj"
    for part in ("gate", "up", "down"):
        MATRICES[f"{ours}.ffn_{part}"] = f"{theirs}.mlp.{part}_proj"
    NORMS[f"{ours}.attn_norm"] = f"{theirs}.input_layernorm"
    NORMS[f"{ours}.ffn_norm"] = f"{theirs}.post_attention_layernorm"


@functools.cache
def drawn():
    """As in a real file, block scales reach 448 and a matrix's own is about 1e-4."""
    random = np.random.default_rng(0)
    tensors = {f"{name}.weight": random.uniform(0.5, 1.5, WIDTH).astype("f4") for name in NORMS}
    # Halves, which also hold every NVFP4 value, so that converting to F16 rounds nothing.
    tensors["token_embd.weight"] = random.standard_normal((VOCABULARY, WIDTH), "f4").astype("f2")
    for name in MATRICES:
        rows = VOCABULARY if name == "output" else WIDTH
        blocks = random.integers(0, 256, (rows, WIDTH // 64, 36), np.uint8)
        blocks[..., :4] = random.integers(0x70, 0x7F, blocks[..., :4].shape)
        tensors[f"{name}.weight"] = blocks.reshape(rows, -1), NVFP4
        tensors[f"{name}.scale"] = random.uniform(5e-5, 2e-4, 1).astype("f4")
        tensors[f"{name}.input_scale"] = np.float32([0.003])
        if name != "output":
            tensors[f"{name}.bias"] = random.normal(0, 0.3, rows).astype("f4")
    return tensors | {"blk.0.attn_k.k_scale": 0.02 * ONE, "blk.1.attn_v.v_scale": 0.05 * ONE}


def decoded():
    return {
        name: gguf.dequantize(*stored) if isinstance(stored, tuple) else stored
        for name, stored in drawn().items()
    }


def write(path, tensors):
    metadata = {"llama.attention.head_count_kv": WIDTH // HEAD_DIM}
    return write_llama(
        path, layers=LAYERS, width=WIDTH, head_dim=HEAD_DIM, metadata=metadata, tensors=tensors
    )


def step(path, tensors):
    return trace_network(open_checkpoint(write(path, tensors)))[1]


def without(*suffixes):
    return {name: stored for name, stored in drawn().items() if not name.endswith(suffixes)}


@pytest.fixture(scope="module")
def expected():
    tensors, state = decoded(), {}
    # GGUF puts the two rows that rotate together side by side, and transformers half a head apart.
    halves = np.arange(WIDTH).reshape(-1, HEAD_DIM // 2, 2).swapaxes(1, 2).ravel()
    for ours, theirs in (MATRICES | NORMS | {"token_embd": "model.embed_tokens"}).items():
        rows = halves if ours.endswith(("attn_q", "attn_k")) else slice(None)
        weight = tensors[f"{ours}.weight"] * tensors.get(f"{ours}.scale", ONE)
        state[f"{theirs}.weight"] = torch.tensor(weight[rows])
        if f"{ours}.bias" in tensors:
            state[f"{theirs}.bias"] = torch.tensor(tensors[f"{ours}.bias"][rows])
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=WIDTH // HEAD_DIM,
        rms_norm_eps=1e-5,
        attention_bias=True,
        mlp_bias=True,
    )
    oracle = LlamaForCausalLM(config).eval()
    oracle.load_state_dict(state)
    with torch.no_grad():
        return oracle(torch.tensor([IDS])).logits[0].numpy()


@pytest.mark.parametrize(
    "where", [{"backend": "cpu"}, {"backend": "meta", "devices": ["cpu"] * 2}], ids=["cpu", "group"]
)
def test_logits(tmp_path, expected, where):
    """The CPU rounds the input of a quantized matrix to 8 bits, so floats give the finer check."""
    assert mean_kl(expected, logits(write(tmp_path / "nvfp4.gguf", drawn()), **where)) < 1e-3
    assert_close(logits(write(tmp_path / "f32.gguf", decoded()), **where), expected)


def test_a_group_exchanges_no_more_for_the_scales(tmp_path):
    def received(graph):
        first = shard(graph, Ledger([1, 1])).shards[0]
        return [first.graph.inputs[name].type.bounds for name in first.sources]

    plain = received(step(tmp_path / "plain.gguf", without("scale")))
    assert len(plain) >= 2 * LAYERS
    assert received(step(tmp_path / "scaled.gguf", drawn())) == plain


def test_a_scale_parts_a_product_from_what_follows_it_but_not_from_its_norm(tmp_path):
    def ops(graph):
        return Counter(node.op.name for node in fuse(graph, lambda node: True).nodes)

    plain = ops(step(tmp_path / "plain.gguf", without("scale", "bias")))
    scaled = ops(step(tmp_path / "scaled.gguf", without("bias")))
    assert (plain["norm_glu"], plain["matmul_add"]) == (LAYERS, 2 * LAYERS)
    assert (scaled["norm_glu"], scaled["matmul_add"]) == (0, 0)
    assert scaled["norm_matmul"] == plain["norm_matmul"] + LAYERS


def test_convert_keeps_the_scales(tmp_path, ferrule, expected):  # noqa: F811
    source, out = write(tmp_path / "nvfp4.gguf", drawn()), tmp_path / "f16.gguf"
    assert ferrule("convert", source, out, "--type", "f16", "--no-progress").status == 0
    written = {tensor.name: tensor.data for tensor in gguf.GGUFReader(out).tensors}
    assert written.keys() == drawn().keys()
    for name in filter(lambda name: name.endswith("scale"), drawn()):
        np.testing.assert_array_equal(written[name], drawn()[name], strict=True)
    assert_close(logits(out, "cpu"), expected)


TIED = {"output.weight": None}
NOT_LINEAR = "and only the matrix of a linear layer can have a scale"


@pytest.mark.parametrize(
    ("name", "value", "more", "message"),
    [
        ("blk.0.attn_q.scale", np.ones(64, "f4"), {}, "is f32[64], and must be f32[1]"),
        ("blk.0.ffn_up.scale", np.ones((1, 1), "f4"), {}, "is f32[1, 1], and must be f32[1]"),
        ("output.scale", np.float16([1]), {}, "is f16[1], and must be f32[1]"),
        ("output.input_scale", np.ones(2, "f4"), {}, "is f32[2], and must be f32[1]"),
        ("blk.1.attn_k.k_scale", np.int32([1]), {}, "is i32[1], and must be f32[1]"),
        ("blk.1.ffn_down.scale", np.nan * ONE, {}, "holds NaN or infinity"),
        ("blk.1.attn_v.scale", np.inf * ONE, {}, "holds NaN or infinity"),
        ("blk.0.attn_norm.scale", ONE, {}, NOT_LINEAR),
        ("token_embd.scale", ONE, {}, NOT_LINEAR),
        ("token_embd.scale", ONE, TIED, NOT_LINEAR),
        ("output.scale", ONE, TIED, "and ignoring them would give wrong answers"),
        ("output.input_scale", ONE, TIED, "and ignoring them would give wrong answers"),
        ("blk.0.attn_k.v_scale", ONE, {}, "and ignoring them would give wrong answers"),
    ],
)
def test_a_scale_that_cannot_be_applied_is_refused_by_name(tmp_path, name, value, more, message):
    path = write_llama(tmp_path / "m.gguf", ["nvfp4"], tensors={name: value, **more})
    with pytest.raises(ModelError, match=f"{re.escape(name)},? {re.escape(message)}"):
        trace_network(open_checkpoint(path))
