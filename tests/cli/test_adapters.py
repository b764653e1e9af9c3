"""Adapters on the command line: run, inspected, imported and merged."""

import gguf
import numpy as np
import pytest

from ferrule import runtime
from ferrule.weights import pieces
from tests.models.adapters import peft_case, random_pairs, saved_peft, write_lora
from tests.models.files import write_gguf
from tests.models.oracles import IDS, assert_logits, saved_oracle
from tests.models.tiny import write_llama


@pytest.fixture
def files(tmp_path):
    scale = {"blk.0.attn_q.scale": np.float32([0.25])}
    base = write_llama(tmp_path / "base.gguf", tensors={"output.weight": None, **scale})
    names = ["attn_q", "ffn_down", "token_embd"]
    return base, write_lora(tmp_path / "a:b.gguf", random_pairs(base, names))


def test_flags_load_adapters(ferrule, files):
    base, lora = files
    run = "run", base, "Hi", "--max-tokens", 6, "--temperature", 0, "--backend", "cpu"
    plain, adapted = ferrule(*run).out, ferrule(*run, "--lora", lora).out
    assert plain != adapted
    assert ferrule(*run, "--lora", lora, "--lora-scaled", f"{lora}:-1").out == plain
    assert ferrule(*run, "--lora-scaled", lora).failed_with("FILE:SCALE")
    for command in "inspect", "explain":
        rows = ferrule(command, base, "--backend", "cpu", "--lora-scaled", f"{lora}:0.5").rows
        assert rows["adapter 0"].endswith("at scale 0.5")
    assert ferrule("inspect", lora).rows["adapter"] == "5 pairs, of rank 4"


def test_a_merge_unties_the_head_and_allows_for_a_scale(ferrule, files, tmp_path):
    (base, lora), out = files, tmp_path / "merged.gguf"
    outcome = ferrule("convert", base, out, "--type", "f16", "--lora-scaled", f"{lora}:0.5")
    assert "its own output.weight" in outcome.err
    with runtime.load(base, "cpu", lora=(lora, 0.5)) as model, runtime.load(out, "cpu") as merged:
        expected = model.logits(IDS)
        assert np.abs(merged.logits(IDS) - expected).max() < 0.02 * expected.std()
    assert "can undo" not in ferrule("convert", base, out, "--lora", lora).err
    assert "can undo" in ferrule("convert", base, out, "--lora", lora, "--type", "q4_0").err
    assert ferrule("convert", base, lora, "--lora", lora).failed_with("Write to another file")
    assert ferrule("convert", lora, out).failed_with("is an adapter")


@pytest.mark.parametrize("kind", ["f32", "q8_0"])
def test_a_merge_of_stacks_in_many_pieces(ferrule, kind, tmp_path, monkeypatch):
    stack, random = "blk.0.ffn_up_exps.weight", np.random.default_rng(0)
    values = random.normal(0, 0.1, (5, 6, 64)).astype(np.float32)
    base, out = (
        write_llama(tmp_path / "base.gguf", [kind], tensors={stack: values}),
        tmp_path / "m.gguf",
    )
    lora = write_lora(tmp_path / "lora.gguf", pairs := random_pairs(base, ["ffn_up"]))
    monkeypatch.setattr(pieces, "_SLAB_VALUES", 13 * 64)
    assert ferrule("convert", base, out, "--type", "f16", "--lora", lora).status == 0
    before, after = (
        {x.name: gguf.dequantize(x.data, x.tensor_type) for x in gguf.GGUFReader(path).tensors}
        for path in (base, out)
    )
    for name, (a, b) in pairs.items():
        np.testing.assert_allclose(after[name], before[name] + 2 * b @ a, rtol=1e-3, atol=1e-6)


def test_a_peft_folder_becomes_a_gguf(ferrule, tmp_path):
    base, folder, expected = peft_case("llama")
    out = tmp_path / "lora.gguf"
    assert "--base MODEL" in ferrule("convert", folder, out).err
    assert ferrule("convert", folder, out, "--base", base).status == 0
    assert_logits(base, expected, "cpu", lora=out, steps=2)


def test_a_peft_folder_is_merged(ferrule, tmp_path):
    saved_oracle(base := tmp_path / "base", tie_word_embeddings=True)
    expected = saved_peft(base, tmp_path / "lora", target_modules=["lm_head", "q_proj"])
    out, flags = tmp_path / "merged.gguf", ("--type", "f16", "--lora", tmp_path / "lora")
    assert ferrule("convert", write_gguf(base), out, *flags).status == 0
    with runtime.load(out, "cpu", kv_type="f32") as merged:
        assert np.abs(merged.logits(IDS) - expected).max() < 0.02 * expected.std()
