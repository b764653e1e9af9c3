import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule.errors import InputError
from ferrule.text import Replies, ReplyOptions, Tokenizer
from tests.text.vocabularies import (
    GPT2,
    byte_metadata,
    hub_tokenizer,
    oracle,
    seeded,
    texts,
    trained_sentencepiece,
)

BYTES = Tokenizer(byte_metadata(control=["<|im_end|>", "<|channel>"], user=["<think>", "abcd"]))


def plain(tokenizer, stop=None):
    options = ReplyOptions(stop=stop, ignore_eos=True)
    return Replies({}, tokenizer, tokenizer.size).start([0], options, chat=False)


def pieces(stream, ids):
    return [delta.text for delta in (*map(stream.push, ids), stream.flush())]


@seeded
@given(text=texts())
def test_pieces_join_to_the_text(text):
    assert "".join(pieces(plain(hub_tokenizer(GPT2)), oracle(GPT2).encode(text).ids)) == text


@seeded
@given(ids=st.lists(st.integers(0, 400), max_size=20))
def test_broken_bytes_read_as_they_do_all_at_once(ids):
    assert "".join(pieces(plain(hub_tokenizer(GPT2)), ids)) == oracle(GPT2).decode(ids)


def test_a_character_arrives_whole():
    assert pieces(plain(BYTES), BYTES.encode("🦙!")) == ["", "", "", "🦙", "!", ""]


@seeded
@given(
    text=st.text("xyé", max_size=20),
    stops=st.lists(st.text("xyé", min_size=1, max_size=5), min_size=1, max_size=3),
)
def test_exactly_the_safe_text_is_shown(text, stops):
    stream, shown = plain(BYTES, stops), ""
    for end, letter in enumerate(text, 1):
        shown += "".join(stream.push(token).text for token in BYTES.encode(letter))
        seen = text[:end]
        complete = [i for i in range(end) if seen.startswith(tuple(stops), i)]
        begun = [i for i in range(end) if any(stop.startswith(seen[i:]) for stop in stops)]
        assert shown == seen[: min(complete or begun or [end])]
        assert stream.stopped == bool(complete)
        if complete:
            assert not any(pieces(stream, BYTES.encode("more")))
            return
    assert shown + stream.flush().text == text


def test_the_earliest_match_in_a_token_wins():
    assert plain(BYTES, ["c", "bcd"]).push(259).text == "a"


def test_one_string_is_one_stop():
    assert "".join(pieces(plain(BYTES, "no"), BYTES.encode("on and no more"))) == "on and "


def test_control_tokens_and_padding_give_no_text():
    ids = [256, 257, np.int64(258), BYTES.size, 10**6]
    assert pieces(plain(BYTES), ids) == ["", "<|channel>", "<think>", "", "", ""]


def test_a_continuation_keeps_its_space():
    model, metadata = trained_sentencepiece()
    assert "".join(pieces(plain(Tokenizer(metadata)), model.encode("sky 🦙"))) == " sky 🦙"


@pytest.mark.parametrize("stop", [[""], [3], ["\ud800"], 3])
def test_bad_stops_are_refused(stop):
    with pytest.raises(InputError, match="stop"):
        plain(BYTES, stop)


def test_a_negative_id_is_refused():
    with pytest.raises(InputError, match="-1"):
        plain(BYTES).push(-1)
