"""Inputs whose square would take many seconds, and whose length takes next to none."""

import time
import tracemalloc

import pytest

from ferrule.text import ChatTemplate, Tokenizer, ToolCall
from ferrule.text.documents import follow
from ferrule.text.messages import plain_messages
from tests.text.families import QUESTION, family
from tests.text.vocabularies import NORMAL, byte_metadata


def seconds(job, *arguments, **options):
    start = time.thread_time()
    job(*arguments, **options)
    return time.thread_time() - start


def answered(count, result):
    """One turn's calls, and their results without ids."""
    calls = [ToolCall(str(index), "f", {}) for index in range(count)]
    turn = {"role": "assistant", "tool_calls": calls}
    return [*QUESTION, turn, *[{"role": "tool", "content": result}] * count]


@pytest.mark.parametrize(
    "search",
    [
        "{% if not n.found %}{% set n.found = j > 0 %}{% endif %}",
        "{% if n.found %}{% elif j > 0 %}{% set n.found = true %}{% else %}.{% endif %}",
        "{% if j > 0 %}{% set n.found = true %}{% endif %}",
    ],
)
def test_a_template_that_searches_the_conversation_for_each_message(search):
    source = (
        "{% for m in messages %}{% set n = namespace(found=false) %}"
        "{% for j in range(messages | length) %}" + search + "{% endfor %}{% endfor %}"
    )
    template = ChatTemplate({"tokenizer.chat_template": source}, family("plain").tokenizer)
    assert seconds(template.render, QUESTION * 3000) < 1


def test_many_results_in_one_turn():
    assert seconds(family("plain").template.render, answered(10_000, "a" * 2000)) < 2


def test_many_results_are_paired_with_their_calls():
    few, many = (seconds(plain_messages, answered(count, "")) for count in (5000, 100_000))
    assert many < 50 * few


def test_many_items_under_a_long_key():
    assert seconds(family("plain").template.render, QUESTION, x={"k" * 10**6: [0] * 10**5}) < 1


def test_references_into_a_long_list():
    root = {"anyOf": list(range(5000))}
    assert seconds(lambda: [follow(f"#/anyOf/{at}", root) for at in range(5000)]) < 1
    assert follow("#/anyOf/4999", root) == 4999


def test_a_long_piece():
    pieces = {"tokens": ["a", "a" * 300_000], "token_type": [NORMAL] * 2, "scores": [0.0] * 2}
    assert seconds(Tokenizer, byte_metadata(model="llama", **pieces)) < 1


def test_a_long_marker():
    metadata = byte_metadata(["<" + "a" * 20_000]) | {"tokenizer.chat_template": "."}
    template = ChatTemplate(metadata, Tokenizer(metadata))
    tracemalloc.start()
    try:
        assert "<" not in template.quoted("a <aaa")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
