"""A head that is damaged, or does not suit its target, is refused at load with the cause."""

import gc
from pathlib import Path

import numpy as np
import pytest

from ferrule import ModelError, runtime
from ferrule.engine.step import PagedStep
from ferrule.weights import open_checkpoint
from tests.drafters.files import HEADS, VOCABULARY
from tests.drafters.recording import SEEDED, load, prompt
from tests.drafters.targets import speculation, target
from tests.models.oracles import saved_oracle


def ones(*shape):
    return np.ones(shape, "f4")


@pytest.mark.parametrize(
    ("head", "keys", "tensors", "cause"),
    [
        ("eagle3", {"target_hidden_size": 64}, {}, "target that is 64 wide, and this one is 48"),
        ("eagle3", {"target_layers": [0, 1, 3]}, {}, "layer 3, and the target has 2 layers"),
        ("eagle3", {"target_layers": [0, 1]}, {}, "2 target_layers, where EAGLE3 has 1 and 3"),
        ("eagle3", {"target_layers": None}, {}, "eagle3.target_layers is None"),
        ("eagle3", {"norm_before_fc": True}, {}, "no tensor enc.output_norm.weight"),
        ("eagle3", {}, {"fc.weight": ones(48, 96)}, r"tensor fc.weight has shape \[48, 96\]"),
        ("eagle3", {}, {"blk.0.attn_norm_2.weight": None}, "no tensor blk.0.attn_norm_2"),
        ("eagle3", {}, {"enc.output_norm.weight": ones(144)}, "no place for 1 .* enc.output_norm"),
        ("eagle3", {}, {"token_embd.weight": ones(300, 48)}, "embeds 300 tokens, and the target"),
        ("eagle3", {}, {"output.weight": ones(40, 48)}, r"output.weight has shape \[40, 48\]"),
        ("eagle3", {}, {"d2t": np.arange(40)}, "no tensor output.weight"),
        ("eagle3_options", {}, {"token_embd.weight": None}, "40 wide, and borrows"),
        ("eagle3_options", {}, {"d2t": np.arange(40) + 2**40}, "d2t must list distinct tokens"),
        ("eagle3_options", {}, {"d2t": np.arange(40) - 1}, "d2t must list distinct tokens"),
        ("eagle3_options", {}, {"d2t": np.arange(40) // 2}, "d2t must list distinct tokens"),
        ("eagle3_options", {}, {"d2t": ones(40)}, "d2t must be a list of integers"),
        ("dflash", {"embedding_length": 64}, {}, "target that is 64 wide"),
        ("dflash", {"block_size": 1}, {}, "dflash.block_size is 1"),
        ("dflash", {"hidden_activation": "relu"}, {}, "hidden_activation is 'relu'"),
        ("dflash", {"attention.head_count_kv": 3}, {}, "attn_k.weight has shape"),
        ("dflash", {}, {"markov_w1.weight": ones(4, 4)}, "no place for 1 .* markov_w1"),
        ("dflash2", {"conv_group_size": 7}, {}, "conv_group_size .7. must divide"),
        ("dflash2", {"selector_top_k": None}, {}, "no dflash.selector_top_k"),
        ("dflash2", {}, {"blk.3.ffn_conv_base": ones(3, 2, 48)}, "ffn_conv_base has shape"),
        ("dflash2", {}, {"selector_successor.weight": ones(9, 12)}, "selector_successor.weight"),
        ("dflash2", {}, {"selector_hidden.weight": None}, "no place for 18 of its tensors"),
    ],
)
def test_a_file_that_does_not_fit(head, keys, tensors, cause, tmp_path):
    path = HEADS[head].changed(keys, tensors).write(tmp_path / "head.gguf")
    with pytest.raises(ModelError, match=f"head.gguf cannot draft for .*llama.gguf: .*{cause}"):
        load("llama", head, draft=path)


@pytest.mark.parametrize("mask", [None, VOCABULARY])
def test_dflash_needs_a_mask_token(mask, tmp_path):
    path = HEADS["dflash"].write(tmp_path / "head.gguf", {"tokenizer.ggml.mask_token_id": mask})
    with pytest.raises(ModelError, match=f"mask_token_id is {mask}"):
        load("llama", "dflash", draft=path)


def test_another_vocabulary(tmp_path):
    known = open_checkpoint(target("llama").path).metadata["tokenizer.ggml.tokens"]
    swapped = {"tokenizer.ggml.tokens": [known[1], known[0], *known[2:]]}
    with pytest.raises(ModelError, match="its token 0 is"):
        load("llama", "eagle3", draft=HEADS["eagle3"].write(tmp_path / "swapped.gguf", swapped))
    sized, none = HEADS["eagle3"].changed({"vocab_size": 500}), {"tokenizer.ggml.model": "none"}
    with pytest.raises(ModelError, match="scores 500 tokens, and not 259"):
        load("llama", "eagle3", draft=sized.write(tmp_path / "sized.gguf", none))


@pytest.mark.parametrize(("head", "speculate"), [("eagle3", "dflash"), ("dflash", "draft")])
def test_a_file_of_another_kind(head, speculate):
    with pytest.raises(ModelError, match=f"is for speculate='{head}' and not '{speculate}'"):
        load("llama", head, speculate=speculate)


@pytest.mark.parametrize("head", ["eagle3", "dflash"])
def test_a_head_is_no_model(head):
    with pytest.raises(ModelError, match="only drafts for another model"):
        runtime.load(speculation(head)["draft"], "cpu")


@pytest.mark.parametrize("head", ["mtp", "eagle3", "dflash"])
def test_an_encoder(head, tmp_path):
    saved_oracle(tmp_path, "bert")
    with pytest.raises(ModelError, match="is an encoder"):
        runtime.load(tmp_path, "cpu", **speculation(head))


@pytest.mark.parametrize("head", ["eagle3", "dflash"])
def test_a_target_that_exposes_nothing(head, monkeypatch):
    monkeypatch.setattr(PagedStep, "expose", lambda *_: None)
    with pytest.raises(ModelError, match=r"does not give to Step\.expose"):
        load("llama", head)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"blk.3.nextn.hnorm.weight": None}, "no tensor blk.3.nextn.hnorm"),
        ({"blk.3.nextn.eh_proj.weight": ones(48, 48)}, "eh_proj.weight has shape"),
        ({"blk.3.nextn.spare.weight": ones(48)}, "no place for 1 .* blk.3.nextn.spare"),
    ],
)
def test_a_damaged_mtp_head(tensors, cause, tmp_path):
    path = target("hy_v3").contents.changed(tensors=tensors).write(tmp_path / "model.gguf")
    with pytest.raises(ModelError, match=f"MTP head of .*model.gguf: .*{cause}"):
        runtime.load(path, "cpu", speculate="mtp")


@pytest.mark.parametrize("head", ["eagle3", "dflash", "dflash2"])
def test_a_head_of_nans_drafts_nothing(head, tmp_path):
    broken = HEADS[head].changed(tensors={"output_norm.weight": ones(48) * np.nan})
    with load("llama", head, draft=broken.write(tmp_path / "head.gguf")) as model:
        result = model.generate(prompt(5), max_tokens=6, **SEEDED)
    assert (len(result.tokens), result.stats.drafted) == (6, 0)


@pytest.mark.parametrize("head", ["eagle3", "dflash2"])
def test_closing_unmaps_the_head(head, tmp_path):
    path = HEADS[head].write(tmp_path / "head.gguf")
    gc.disable()
    try:
        with load("llama", head, draft=path) as model:
            model.generate(prompt(5), max_tokens=6, **SEEDED)
            assert str(path) in Path("/proc/self/maps").read_text()
        assert str(path) not in Path("/proc/self/maps").read_text()
    finally:
        gc.enable()
