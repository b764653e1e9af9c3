"""The arrays must give the ids that the `tokenizers` library gives from the source."""

import json

import pytest
import tokenizers
from hypothesis import given, settings
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from ferrule.convert.vocabulary import with_arrays
from ferrule.errors import ModelError
from ferrule.text import Tokenizer
from tests.convert.folders import VOCABULARY, byte_level, gemma, qwen35, sentencepiece
from tests.text.vocabularies import BERT, SMOLLM, ggml, oracle, seeded, texts

LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def convert(tokenizer, rows=VOCABULARY, **metadata):
    return with_arrays("tiny", {"tokenizer.huggingface.json": tokenizer.to_str(), **metadata}, rows)


def changed(tokenizer, **parts):
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


def split_by(pattern):
    steps = [
        pre_tokenizers.Split(Regex(pattern), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ]
    return changed(byte_level(), pre_tokenizer=pre_tokenizers.Sequence(steps))


def adding(token):
    tokenizer = byte_level()
    tokenizer.add_special_tokens([token])
    return tokenizer


def with_model(tokenizer, **model):
    config = json.loads(tokenizer.to_str())
    config["model"] |= model
    return tokenizers.Tokenizer.from_str(json.dumps(config))


@pytest.mark.parametrize(
    ("make", "model", "pre"),
    [
        (lambda: oracle(SMOLLM), "gpt2", "smollm"),
        (byte_level, "gpt2", "gpt-2"),
        (lambda: with_model(byte_level(), ignore_merges=True), "gpt2", "gpt-2"),
        (lambda: with_model(split_by(LLAMA_3), ignore_merges=True), "gpt2", "llama-bpe"),
        (lambda: split_by(LLAMA_3), "gpt2", "dbrx"),
        (lambda: split_by(LLAMA_3.replace("{1,3}", "")), "gpt2", "qwen2"),
        (qwen35, "gpt2", "qwen35"),
        (lambda: oracle(BERT), "bert", "default"),
        (lambda: oracle("google-bert/bert-base-cased"), "bert", "default"),
        (sentencepiece, "llama", "default"),
        (
            lambda: changed(sentencepiece(), normalizer=normalizers.Replace(" ", "▁")),
            "llama",
            "default",
        ),
    ],
)
def test_the_arrays_give_the_sources_ids(make, model, pre):
    source = make()
    metadata = convert(source, rows=None)
    assert metadata.items() >= ggml(model=model, pre=pre).items()
    assert "tokenizer.huggingface.json" not in metadata
    converted = Tokenizer(metadata)

    @settings(seeded, max_examples=25)
    @given(texts("</s>", "<think>", "<|im_end|>"))
    def agree(text):
        assert converted.encode(text) == source.encode(text).ids

    agree()


@pytest.mark.parametrize(("architecture", "model"), [("gemma3", "llama"), ("gemma4", "gemma4")])
def test_gemmas_arrays_give_the_sources_ids(architecture, model):
    source = gemma()
    metadata = convert(source, rows=None, **{"general.architecture": architecture})
    assert metadata["tokenizer.ggml.model"] == model
    converted = Tokenizer(metadata)

    @settings(seeded, max_examples=100)
    @given(texts("<|channel>", "<turn|>", "<table>", "\n\n\n", "\n \n"))
    def agree(text):
        assert converted.encode(text, add_special=False) == source.encode(text).ids

    agree()


def test_the_syntax_of_a_reply_is_visible_to_llama_cpp_and_still_a_marker():
    metadata = convert(gemma(), rows=None, **{"general.architecture": "gemma4"})
    token, converted = gemma().token_to_id("<|channel>"), Tokenizer(metadata)
    assert metadata["tokenizer.ggml.token_type"][token] == 4
    assert converted.shown(token) == b"<|channel>"
    assert token not in converted.encode("<|channel>", parse_special=False)


def test_a_control_token_that_has_no_embedding_is_left_out():
    rows = byte_level().get_vocab_size()
    assert len(convert(adding("<image_soft_token>"), rows)["tokenizer.ggml.tokens"]) == rows


def test_tokens_are_typed_and_fill_the_embedding():
    metadata = convert(byte_level())
    kinds = dict(zip(*(metadata[key] for key in ggml(tokens=0, token_type=0)), strict=True))
    assert len(kinds) == VOCABULARY
    assert [kinds[text] for text in ("a", "<s>", "<think>", "[PAD447]")] == [1, 3, 4, 5]
    assert convert(sentencepiece())["tokenizer.ggml.token_type"][:4] == [2, 3, 3, 6]


def test_special_tokens_and_templates_are_stated_as_llama_cpp_reads_them():
    stated = ggml(eos_token_id=2, eos_token_ids=[2, 0]) | {"tokenizer.chat_template.rag": "x"}
    metadata = convert(sentencepiece(), **stated)
    expected = ggml(bos_token_id=1, eot_token_id=0, add_bos_token=True, add_eos_token=False)
    assert metadata.items() >= (stated | expected | {"tokenizer.chat_templates": ["rag"]}).items()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: split_by(r"\w+"), "the way its pre-tokenizer splits"),
        (lambda: split_by(LLAMA_3.replace("{1,3}", "{1,4}")), "the way its pre-tokenizer splits"),
        (lambda: changed(byte_level(), pre_tokenizer=pre_tokenizers.ByteLevel()), "splits"),
        (lambda: changed(byte_level(), normalizer=normalizers.NFKC()), "normalizes text"),
        (lambda: changed(sentencepiece(), model=models.Unigram([("a", 0.0)], 0)), "is Unigram"),
        (lambda: with_model(byte_level(), dropout=0.1), "dropout"),
        (lambda: with_model(byte_level(), ignore_merges=True, merges=[]), "ignore_merges"),
        (lambda: with_model(sentencepiece(), byte_fallback=False), "single bytes"),
        (
            lambda: changed(
                sentencepiece(),
                normalizer=None,
                pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
            ),
            "prepend_scheme 'first'",
        ),
        (lambda: adding(AddedToken("<mask>", lstrip=True)), "ids of .*<mask>.* would change"),
        (lambda: oracle(SMOLLM), "49,152 tokens for 448 embeddings"),
    ],
)
def test_a_tokenizer_that_gguf_cannot_express_is_refused(make, cause):
    with pytest.raises(ModelError, match=f"tokenizer of tiny cannot be written .*{cause}"):
        convert(make())
