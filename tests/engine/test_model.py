import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ferrule import ContextError, FerruleError, InputError, ModelError, runtime
from tests.models.tiny import END, START, VOCABULARY, random_ids, write_llama

SAMPLED = {"max_tokens": 40, "seed": 1, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hi"}]


def outcome(result):
    return result.text, result.tokens, result.finish_reason


def letters(model):
    """Options under which every token is one lower-case letter."""
    return SAMPLED | {"logit_bias": dict.fromkeys(model.tokenize("abcdefghijklmnop"), 100)}


def test_greedy_follows_the_logits(model):
    result = model.generate("Hello", temperature=0, max_tokens=40, ignore_eos=True)
    best = model.logits(model.tokenize("Hello") + result.tokens).argmax(-1)
    assert result.tokens == best[4:-1].tolist()
    assert (len(result.tokens), result.finish_reason) == (40, "length")
    assert result.stats.prompt_tokens == 5
    assert result.stats.prompt_seconds > 0 < result.stats.decode_seconds


def test_chat_uses_the_template(model):
    expected = model.generate("<s>user:Hi<|end|><s>bot:", **SAMPLED)
    assert outcome(model.chat(HELLO, **SAMPLED)) == outcome(expected)


@pytest.mark.parametrize("count", [0, 1, 2, 40])
def test_a_stream_equals_the_result(model, count):
    options = SAMPLED | {"max_tokens": count}
    expected = model.generate("Hello", **options)
    *pieces, last = model.generate("Hello", stream=True, **options)
    assert len(expected.tokens) == count
    assert "".join(piece.text for piece in (*pieces, last)) == expected.text
    assert all(piece.text and piece.result is None for piece in pieces)
    assert outcome(last.result) == outcome(expected)


def test_end_tokens(model):
    options = {"logit_bias": {END: 100}, "max_tokens": 3}
    assert outcome(model.generate("Hi", **options)) == ("", [], "stop")
    assert outcome(model.generate("Hi", ignore_eos=True, **options)) == ("", [END] * 3, "length")


def test_stop_strings(model):
    options = letters(model)
    whole = model.generate("Hi", **options)
    stop = whole.text[20:23]
    at = whole.text.index(stop)
    expected = whole.text[:at], whole.tokens[: at + 3], "stop"
    for given in (stop, ["Z", stop], iter([stop])):
        results = model.generate_batch(["Hi", "Hi"], stop=given, **options)
        assert list(map(outcome, results)) == [expected] * 2
    pieces = model.generate("Hi", stop=stop, stream=True, **options)
    assert "".join(piece.text for piece in pieces) == expected[0]
    assert outcome(model.generate("Hi", stop=whole.text[-2:] + "Z", **options)) == outcome(whole)


def test_a_full_context(tiny):
    with runtime.load(tiny, "cpu", threads=1, context=64) as model:
        for length in (10, 63, 64):
            result = model.generate(random_ids(length), ignore_eos=True)
            assert (len(result.tokens), result.finish_reason) == (64 - length, "length")
        assert model.logits(random_ids(64)).shape == (64, VOCABULARY)
        for call in (model.generate, model.logits):
            with pytest.raises(ContextError, match=r"65 tokens.*64"):
                call(random_ids(65))
        with pytest.raises(ContextError):
            model.chat([{"role": "user", "content": "a" * 60}], stream=True)


@pytest.mark.parametrize("unit", ["ab ", "a", " ", "\n"])
def test_a_huge_text_is_refused_without_being_tokenized_whole(model, unit):
    text = unit * 3_000_000
    with pytest.raises(ContextError, match="well over"):
        model.generate(text)
    with pytest.raises(ContextError, match="well over"):
        model.chat([{"role": "user", "content": text}])


def test_batches_interleaved_streams_and_threads_agree(model):
    prompts, options = [random_ids(length) for length in (3, 700, 64, 31)], letters(model)

    def answer(prompt):
        return model.generate(prompt, **options).text

    expected = list(map(answer, prompts))
    assert len(set(expected)) == 4
    assert [result.text for result in model.generate_batch(prompts, **options)] == expected
    turns = list(zip(*(model.generate(p, stream=True, **options) for p in prompts), strict=True))
    assert ["".join(turn[at].text for turn in turns) for at in range(4)] == expected
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(answer, prompts * 4)) == expected * 4
    assert model.generate_batch([]) == []


def test_numpy_values_are_accepted(model):
    ids = np.array([1, 2, 3], np.uint8)
    options = {"max_tokens": np.int8(40), "seed": np.uint64(1), "ignore_eos": np.True_}
    assert model.generate(ids, **options).tokens == model.generate([1, 2, 3], **SAMPLED).tokens
    assert ids.tolist() == [1, 2, 3]


def test_padding_ids_have_no_text(model):
    result = model.generate("Hi", logit_bias={VOCABULARY - 1: 100}, max_tokens=2)
    assert (result.text, result.tokens) == ("", [VOCABULARY - 1] * 2)
    assert model.detokenize(np.array([START, *result.tokens, *model.tokenize("é")])) == "<s>é"
    for ids in ([VOCABULARY], [-1], [260.0], 5):
        with pytest.raises(InputError, match="oken id"):
            model.detokenize(ids)


@pytest.mark.parametrize("metadata", [{}, {"tokenizer.ggml.model": "no_vocab"}])
def test_ids_need_no_vocabulary(model, tmp_path, metadata):
    path = write_llama(tmp_path / "bare.gguf", text=False, metadata=metadata)
    with runtime.load(path, "cpu", threads=1, deterministic=True) as bare:
        np.testing.assert_array_equal(bare.logits([1, 2]), model.logits([1, 2]))
        expected = "", model.generate([1, 2], **SAMPLED).tokens, "length"
        assert outcome(bare.generate([1, 2], **SAMPLED)) == expected
        (piece,) = bare.generate([1, 2], stream=True, **SAMPLED)
        assert outcome(piece.result) == expected
        for call in (
            lambda: bare.tokenize("Hi"),
            lambda: bare.detokenize([1]),
            lambda: bare.generate("Hi"),
            lambda: bare.generate([1], stop="a"),
            lambda: bare.chat(HELLO),
        ):
            with pytest.raises(ModelError, match=r"vocabulary|tokenizer"):
                call()


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([VOCABULARY], "token id 264, outside"),
        ([1, -1], "token id -1"),
        ([2**70], "outside"),
        ([1.0], "1.0, which is not a token id"),
        ([True], "True"),
        (["1"], "'1'"),
        ([[1]], r"\[1\]"),
        ([], "empty"),
        (None, "NoneType"),
        (b"Hi", "bytes"),
        (7, "int"),
        (np.ones((2, 2), int), "ndarray"),
        (range(10**12), "1,000,000,000,000 tokens"),
    ],
)
def test_bad_prompts(model, prompt, cause):
    for call in (model.generate, model.logits, lambda ids: model.generate(ids, stream=True)):
        with pytest.raises(InputError, match=cause):
            call(prompt)


def test_a_batch_is_a_list(model):
    with pytest.raises(InputError, match="list of prompts"):
        model.generate_batch("Hi")


BAD_OPTIONS = {
    "max_tokens": [-1, 1.5, True, "3"],
    "temperature": [-1, math.nan, math.inf, 10**400, "hot"],
    "top_k": [-1, 0.5],
    "top_p": [1.1, math.nan],
    "min_p": [-0.1, math.nan],
    "seed": [-1, 2**64, 1.0],
    "stop": ["", [""], [1], 5, b"", b"a"],
    "ignore_eos": ["no"],
    "repeat_penalty": [0, math.nan],
    "presence_penalty": [math.inf],
    "frequency_penalty": [math.nan],
    "repeat_last_n": [-1],
    "logit_bias": [[1], {1: math.nan}, {1: math.inf}, {1: 10**400}, {"1": 1}, {VOCABULARY: 1}],
    "max_new_tokens": [3],
}


@pytest.mark.parametrize("name", BAD_OPTIONS)
def test_bad_options(model, name):
    for value in BAD_OPTIONS[name]:
        with pytest.raises(InputError, match=name):
            model.generate("Hi", stream=True, **{name: value})


def test_a_stream_keeps_its_model_open(model, tiny):
    stream = runtime.load(tiny, "cpu", threads=1).generate("Hi", stream=True, **letters(model))
    assert len("".join(piece.text for piece in stream)) == 40


def test_use_after_close(model):
    stream = model.generate("Hi", stream=True, **letters(model))
    next(stream)
    model.close()
    model.close()
    for call in (
        lambda: next(stream),
        lambda: model.generate("Hi", max_tokens=0),
        lambda: model.chat(HELLO, stream=True),
        lambda: model.logits([1]),
    ):
        with pytest.raises(FerruleError, match="closed"):
            call()
    assert model.info.architecture == "llama"
