import json
import subprocess
import sys
import time
from functools import cache
from unittest import mock

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, trainers

from ferrule.errors import InputError, ModelError
from ferrule.text import Tokenizer
from ferrule.text.pretokenizers import PRE_TOKENIZERS
from tests.text.vocabularies import (
    BERT,
    CONTROL,
    CORPUS,
    GPT2,
    NORMAL,
    SMOLLM,
    arrays,
    byte_metadata,
    from_json,
    ggml,
    hub_metadata,
    hub_text,
    hub_tokenizer,
    oracle,
    seeded,
    texts,
    trained_sentencepiece,
)

MARKERS = ("<|im_start|>", "<|im_end|>", "<|endoftext|>", "[MASK]")


@pytest.mark.parametrize("form", ["gguf", "json"])
@pytest.mark.parametrize("repo", [SMOLLM, GPT2, BERT])
@seeded
@given(text=texts(*MARKERS))
def test_ids_equal_those_of_the_models_own_tokenizer(repo, form, text):
    assert hub_tokenizer(repo, form).encode(text) == oracle(repo).encode(text).ids


@pytest.mark.parametrize("form", ["gguf", "json"])
@seeded
@given(text=texts(*MARKERS))
def test_decode_inverts_encode(form, text):
    tokenizer = hub_tokenizer(GPT2, form)
    assert tokenizer.decode(tokenizer.encode(text)) == text
    spelled = tokenizer.encode(text, parse_special=False)
    assert tokenizer.decode(spelled) == text
    assert 50256 not in spelled


@cache
def llama(prefix=True):
    return Tokenizer(trained_sentencepiece(prefix)[1])


@pytest.mark.parametrize("prefix", [True, False])
@seeded
@given(text=texts("<s>", "<|end|>"))
def test_ids_equal_sentencepieces(prefix, text):
    model, tokenizer = trained_sentencepiece(prefix)[0], llama(prefix)
    assert tokenizer.encode(text, parse_special=False) == model.encode(text, add_bos=True)
    assert tokenizer.decode(tokenizer.encode(text, add_special=False)) == text


@cache
def metaspace(scheme):
    """An oracle in the manner of Gemma (never), Mistral (first) or Llama 2 (always)."""
    trained = tokenizers.Tokenizer(models.BPE())
    trained.normalizer = normalizers.Replace(" ", "▁")
    reserved = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=480, special_tokens=reserved, show_progress=False)
    trained.train_from_iterator([*CORPUS, *["\n\n\n"] * 9], trainer)
    model = json.loads(trained.to_str())["model"]
    merges = list(map(tuple, model["merges"]))
    expected = tokenizers.Tokenizer(models.BPE(model["vocab"], merges, byte_fallback=True))
    expected.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    expected.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    expected.add_special_tokens(["<bos>", AddedToken("<|strip|>", lstrip=True, rstrip=True)])
    expected.add_tokens(["<think>", "<|turn|>"])
    return expected, from_json(expected.to_str())


@pytest.mark.parametrize("scheme", ["never", "first", "always"])
@seeded
@given(text=texts("<bos>", "<|strip|>", "<think>", "<|turn|>"))
def test_spaces_around_added_tokens_follow_the_json(scheme, text):
    expected, tokenizer = metaspace(scheme)
    assert tokenizer.encode(text) == expected.encode(text).ids
    assert tokenizer.size == expected.get_vocab_size()
    assert tokenizer.markers["<|turn|>"] not in tokenizer.encode(text, parse_special=False)


@cache
def gemma4():
    return Tokenizer(arrays(metaspace("never")[0].to_str()) | ggml(model="gemma4"))


@seeded
@given(text=texts("<think>", "\n\n\n"))
def test_gemma4_merges_raw_text_behind_a_bos(text):
    ids = gemma4().encode(text)
    assert ids == metaspace("never")[0].encode("<bos>" + text).ids
    assert gemma4().decode(ids[1:]) == text


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "I|'|M| camelCase| 12345| e|\u0301!|\n"),
        ("smollm", "I|'|M| camelCase| |1|2|3|4|5| e|\u0301!|\n"),
        ("llama-bpe", "I|'M| camelCase| |123|45| e|\u0301!\n"),
        ("qwen2", "I|'M| camelCase| |1|2|3|4|5| e|\u0301!\n"),
        ("qwen35", "I|'M| camelCase| |1|2|3|4|5| e\u0301|!\n"),
        ("gpt-4o", "I'M| camel|Case| |123|45| e\u0301|!\n"),
        ("tekken", "I|'M| camel|Case| |1|2|3|4|5| e\u0301|!\n"),
        ("deepseek-v3", "I|'M| camelCase| |123|45| e\u0301|!\n"),
    ],
)
def test_each_family_splits_words_its_own_way(name, words):
    patterns = map(tokenizers.Regex, PRE_TOKENIZERS[name].patterns)
    splitter = pre_tokenizers.Sequence([pre_tokenizers.Split(p, "isolated") for p in patterns])
    assert "|".join(word for word, _ in splitter.pre_tokenize_str(words.replace("|", ""))) == words


@pytest.mark.parametrize("name", {family: name for name, family in PRE_TOKENIZERS.items()}.values())
def test_long_runs_survive_in_linear_time(name):
    tokenizer = Tokenizer(byte_metadata(pre=name))
    text = "x".join(run * 15_000 for run in (" ", "A", "7", "\n", "!")) + " ".join(CORPUS) + "\0"
    start = time.thread_time()
    ids = tokenizer.encode(text)
    assert time.thread_time() - start < 1
    assert tokenizer.decode(ids) == text


def test_a_whole_word_needs_no_merges_in_llama_3():
    tokens = [*byte_metadata()["tokenizer.ggml.tokens"], "sky"]
    word = {"tokens": tokens, "token_type": [NORMAL] * 257}
    assert Tokenizer(byte_metadata(pre="llama-bpe", **word)).encode("sky") == [256]
    assert len(Tokenizer(byte_metadata(pre="qwen2", **word)).encode("sky")) == 3


def test_merges_cannot_spell_a_marker():
    metadata = ggml(
        model="gemma4",
        tokens=["<", "s", ">", "<s", "<s>"],
        token_type=[NORMAL] * 4 + [CONTROL],
        merges=["< s", "<s >"],
    )
    assert Tokenizer(metadata).encode("<s>", parse_special=False) == [0, 1, 2]


def test_the_longest_marker_wins():
    tokenizer = Tokenizer(byte_metadata(control=["<a>", "<a>>", "<a>b.", "(*"]))
    assert tokenizer.encode("<a>><a>b.(*<a>") == [257, 258, 259, 256]
    assert tokenizer.encode("<a>bc")[0] == 256


def test_bos_and_eos_are_added_once():
    ends = {"bos_token_id": 256, "eos_token_id": 257, "add_bos_token": True, "add_eos_token": True}
    tokenizer = Tokenizer(byte_metadata(control=["<s>", "</s>"], **ends))
    for text in ("a", "<s>a", "a</s>", "<s>a</s>"):
        assert tokenizer.decode(tokenizer.encode(text)) == "<s>a</s>"
    assert tokenizer.encode("", add_special=False) == []


def test_stated_flags_override_the_json():
    assert from_json(hub_text(BERT), add_bos_token=False).encode("hello") == [7592, 102]
    stated = from_json(hub_text(GPT2), bos_token_id=50256, add_bos_token=True)
    assert stated.encode("Hello") == [50256, 15496]


def test_a_json_neither_cuts_nor_pads():
    saved = tokenizers.Tokenizer.from_str(metaspace("never")[0].to_str())
    saved.enable_truncation(4)
    saved.enable_padding(length=500)
    assert from_json(saved.to_str()).encode(CORPUS[0]) == metaspace("never")[1].encode(CORPUS[0])


def test_phi_3_markers_swallow_blanks():
    phi = Tokenizer(trained_sentencepiece()[1] | {"general.name": "Phi-3-mini"})
    assert phi.encode("<|user|>\n sky") == llama().encode("<|user|>sky")


def test_wordpiece_decodes_to_words():
    tokenizer = hub_tokenizer(BERT)
    assert tokenizer.decode(tokenizer.encode("Unaffable sky")) == "[CLS] unaffable sky [SEP]"


def test_end_tokens():
    control = ["<a>", "<b>", "<c>", "<d>", "<|im_end|>", "<|im_start|>", "<|end|>"]
    named = {"eos_token_id": 256, "eot_token_id": 257, "eom_token_id": 258, "eos_token_ids": [259]}
    assert Tokenizer(byte_metadata(control, **named)).end_tokens == {256, 257, 258, 259, 260, 262}
    assert Tokenizer(byte_metadata(["<|end|>", "<|return|>", "<|call|>"])).end_tokens == {257, 258}
    assert Tokenizer(byte_metadata(["<end_of_turn>"], user=["</s>"])).end_tokens == {256}


@pytest.mark.parametrize("model", ["gemma4", "llama"])
def test_gemmas_markers_count_though_a_file_types_them_as_normal(model):
    tokens = ["<eos>", "<turn|>", "<start_of_turn>", "a"]
    arrays = {"tokens": tokens, "token_type": [1, 3, 1, 1], "merges": [], "scores": [0.0] * 4}
    tokenizer = Tokenizer(ggml(model=model, eos_token_id=1, add_space_prefix=False, **arrays))
    assert tokenizer.end_tokens == {0, 1}
    assert tokenizer.encode("<start_of_turn>a<eos>", add_special=False) == [2, 3, 0]


def test_the_end_of_a_message_is_shown_only_where_the_reply_goes_on():
    assert Tokenizer(byte_metadata(["<|end|>", "<|return|>"])).shown(256) == b"<|end|>"
    assert Tokenizer(byte_metadata(["<|end|>"])).shown(256) == b""


def test_named_tokens_are_markers_without_token_types():
    metadata = byte_metadata(["<end>"], eos_token_id=256)
    del metadata["tokenizer.ggml.token_type"]
    assert Tokenizer(metadata).encode("<end>") == [256]


def test_numpy_ids_decode():
    assert hub_tokenizer(GPT2).decode(np.array([15496, 995], np.int32)) == "Hello world"


@pytest.mark.parametrize(
    "ids", [[-1], [256], [2**70], [1.0], ["1"], [None], [True], [[1]], 3, "ab", np.array(3)]
)
def test_bad_ids_are_refused(ids):
    with pytest.raises(InputError, match=r"[Tt]oken id"):
        Tokenizer(byte_metadata()).decode(ids)


@pytest.mark.parametrize("text", ["a\ud800", b"a", None, ["a"]])
def test_bad_text_is_refused(text):
    with pytest.raises(InputError, match=r"surrogate|must be a str"):
        Tokenizer(byte_metadata()).encode(text)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (ggml(model=""), "no tokenizer"),
        (ggml(model="rwkv"), "rwkv"),
        (ggml(model=[1]), "ggml.model"),
        (ggml(pre="novel"), "novel"),
        (ggml(pre=""), "no pre-tokenizer"),
        (ggml(tokens=[]), "empty"),
        (ggml(tokens=[1, 2]), "ggml.tokens"),
        (ggml(tokens=["a"] * 256), "twice"),
        (ggml(token_type=[1]), "1 entries for 256"),
        (ggml(merges="a b"), "ggml.merges"),
        (ggml(merges=["ab"]), "'ab'"),
        (ggml(merges=["a b"]), "'a b'"),
        (ggml(model="llama"), "scores is missing"),
        (ggml(model="bert"), "unknown_token_id"),
        (ggml(bos_token_id=256), "bos_token_id"),
        (ggml(eos_token_id="2"), "eos_token_id"),
        (ggml(eos_token_ids=[1, 999]), "eos_token_ids"),
        (ggml(add_bos_token="yes"), "add_bos_token"),
        (byte_metadata(["<" + "a" * size for size in range(1, 1000)]), "begin with one another"),
        ({"tokenizer.huggingface.json": "{"}, "tokenizer.json"),
        ({"tokenizer.huggingface.json": 7}, "not text"),
        (
            {"tokenizer.huggingface.json": '{"model": {"vocab": {"a": 0}, "merges": ["a a"]}}'},
            "'a a'",
        ),
    ],
)
def test_a_malformed_vocabulary_is_named(change, cause, capfd):
    with pytest.raises(ModelError, match=cause):
        Tokenizer(byte_metadata() | change)
    assert capfd.readouterr() == ("", "")


FORK = """
import json, os, sys
from ferrule.text import ChatTemplate, Tokenizer
metadata = json.load(sys.stdin)
tokenizer = Tokenizer(metadata)
ChatTemplate(metadata, tokenizer)
ids = tokenizer.encode("sky " * 1000)
assert not {"gguf", "jinja2", "transformers"} & set(sys.modules)
if os.fork() == 0:
    os._exit(tokenizer.encode("sky " * 1000) != ids)
sys.exit(os.wait()[1] != 0)
"""


def test_start_up_is_light_and_a_fork_is_silent():
    done = subprocess.run(
        [sys.executable, "-c", FORK],
        input=json.dumps(byte_metadata()),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize("repo", [SMOLLM, GPT2, BERT])
@seeded
@given(text=texts(*MARKERS))
def test_slicing_a_long_text_keeps_its_ids(repo, text):
    text = (text + " The quick fox, 1234 times.\n\n  Don't") * 40
    with mock.patch("ferrule.text.tokenizer._SLICE", 300):
        assert hub_tokenizer(repo, "gguf").encode(text) == oracle(repo).encode(text).ids


def test_wordpiece_ends_in_a_separator_whatever_the_flags_say():
    """llama.cpp's converter writes a false `add_sep_token` for BERT."""
    flags = ggml(add_eos_token=False, add_sep_token=False)
    assert Tokenizer(hub_metadata(BERT) | flags).encode("Hi") == oracle(BERT).encode("Hi").ids
