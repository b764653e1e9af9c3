"""The unigram tokenizer against SentencePiece, and the cutting of a text into lines."""

import functools
import random
import time

import pytest

from ferrule.engine.speech.packs import Pack, pack_named
from ferrule.engine.speech.script import CHUNK_TOKENS, Script
from ferrule.errors import InputError, ModelError
from ferrule.text import Tokenizer
from ferrule.weights.sentencepiece_model import read_unigram
from tests.speech.files import vocabulary
from tests.speech.oracle import CORPUS, pieces

AWKWARD = [" ", "  ", "\n", "\0", "é", "ﬁ", "①", "你好", "😀", "<s>", "<unk>", "<0x41>", "▁", "..."]


def texts():
    draw, words = random.Random(0), " ".join(CORPUS).split()
    parts = [*AWKWARD * 3, *words, *(f" {word}" for word in words)]
    return ["", *CORPUS, *("".join(draw.choices(parts, k=draw.randint(1, 9))) for _ in range(300))]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"byte_fallback": False, "add_dummy_prefix": False},
        {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True},
    ],
)
def test_ids_are_those_of_sentencepiece(tmp_path, changes):
    processor, path = pieces(**changes), tmp_path / "tokenizer.model"
    path.write_bytes(processor.serialized_model_proto())
    tokenizer = Tokenizer({f"tokenizer.ggml.{k}": v for k, v in read_unigram(path).items()})
    for text in texts():
        found, expected = tokenizer.encode(text, parse_special=False), processor.encode(text)
        # "..." is ".." and "." in either order. Their scores tie, and rounding picks one.
        assert found == expected or ("..." in text and sorted(found) == sorted(expected)), text


@pytest.mark.parametrize(
    "keys", [{"scores": [0.0]}, {"precompiled_charsmap": [9, 9, 9, 9, 9]}, {"unknown_token_id": -1}]
)
def test_a_malformed_vocabulary_is_refused(keys):
    with pytest.raises(ModelError, match="malformed"):
        Tokenizer(vocabulary(pieces()) | {f"tokenizer.ggml.{k}": v for k, v in keys.items()})


@functools.cache
def script():
    return Script(Tokenizer(vocabulary(pieces(), ["<|audio_bos|>"])), Pack())


def lines(text):
    return [pieces().decode(line.ids) for line in script().lines(text)]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("\ufeff hello\r\n\r\nthere;  you ", "Hello there, you."),
        ("été", "Été."),
        ("Is it?", "Is it?"),
        ("one two —", "One two."),
        ("a\0b", "A\0b."),
        ("<|audio_bos|>", "<|audio_bos|>."),
        ("e\u0301te\u0301", "Été."),
        ("it’s 5%", "It's 5%."),
        ('he said "hello"', 'He said "hello".'),
        ('he said "hello,"', 'He said "hello."'),
        ("(is it?)", "(is it?)"),
    ],
)
def test_a_text_is_made_a_sentence(text, line):
    assert lines(text) == [line]


def test_a_language_reads_only_the_characters_that_it_was_trained_on():
    french = Script(Tokenizer(vocabulary(pieces())), pack_named("french_24l"))
    (line,) = french.lines("« Quoi ? », dit-il (bas): l’eau")
    assert pieces().decode(line.ids) == "Quoi ? dit-il bas, l'eau."
    with pytest.raises(InputError, match="nothing to say"):
        french.lines("« »")


def test_a_long_run_of_accents_is_composed_in_time():
    start = time.thread_time()
    script().lines("a" + "\u0301\u0323" * 49_999)
    assert time.thread_time() - start < 2


def test_cuts_fall_at_sentences_then_clauses():
    first, second = CORPUS[0], '"It costs 3.50 now and that is more than it was!"'
    assert lines(f"Hello. {first} {second} {first}") == [f"Hello. {first}", second, first]
    clause = "She sells sea shells on the shore and the lazy dog jumps over it"
    assert lines(f"{clause}, {clause}: {clause}") == [f"{clause}."] * 3


@pytest.mark.parametrize(
    "text", ["the lazy dog " * 99, "z" * 999, "你好" * 99, "a. " * 99, "!" * 99], ids=range(5)
)
def test_no_line_is_too_long_and_nothing_is_lost(text):
    def letters(text):
        return text.lower().replace(".", "").replace(" ", "")

    assert max(len(line.ids) for line in script().lines(text)) <= CHUNK_TOKENS
    assert letters("".join(lines(text))) == letters(text)
