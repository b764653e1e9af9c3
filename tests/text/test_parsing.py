import json
import timeit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule.text import Delta, ReplyOptions
from tests.text.families import (
    END,
    FAMILIES,
    QUESTION,
    REASONERS,
    Speaker,
    family,
    family_metadata,
    gathered,
    tool,
)
from tests.text.vocabularies import seeded

STRING = {"type": "string"}
TOOLS = [
    tool("write", path=STRING, body=STRING, mode={"type": "integer"}, force={"type": "boolean"}),
    tool("plot", points={"type": "array"}, style={"type": "object"}, scale={"type": "null"}),
    tool("now"),
]
CALLS = [
    ("write", {"path": "007", "body": ' a "b"\\\n\t<c> {é🦙}] \n', "mode": 420, "force": True}),
    ("plot", {"points": [[1, -2.5e-7], []], "style": {"a": {"b": "}"}, "c": False}, "scale": None}),
    ("now", {}),
]
THOUGHT = "Is 1 < 2?\n\nIt is."


def reply_text(name, content, calls):
    """What the family's template writes for a turn, beyond the prompt for that turn."""
    speaker = family(name)
    turn = {"role": "assistant", "content": content}
    turn["tool_calls"] = [{"name": tool, "arguments": arguments} for tool, arguments in calls]
    turn["reasoning_content"] = THOUGHT if name in REASONERS else None
    prompt = speaker.tokenizer.decode(speaker.template.encode(QUESTION, tools=TOOLS))
    whole = speaker.template.encode([*QUESTION, turn], False, tools=TOOLS)
    return speaker.tokenizer.decode(whole).removeprefix(prompt).removesuffix(END)


def turns():
    for name in FAMILIES:
        yield name, "A <b>bold</b> answer:\n\n  [1] {2} <tool", []
        yield from ((name, "", [call]) for call in CALLS)
        if name not in ("llama", "harmony"):
            yield name, "On it.", CALLS


def in_chunks(name, chunks, **options):
    """Each chunk is made one token, so that the text arrives cut just there."""
    speaker = Speaker(family_metadata(name))
    first, shown = speaker.vocabulary, speaker.tokenizer.shown
    speaker.tokenizer.shown = lambda t: chunks[t - first].encode() if t >= first else shown(t)
    options = ReplyOptions(**options)
    prompt = speaker.template.encode(QUESTION, tools=options.tools)

    def say(order):
        reply = speaker.replies.start(prompt, options, chat=True)
        return gathered(reply, [reply.push(first + index) for index in order])

    return say


@pytest.mark.parametrize(("name", "content", "calls"), list(turns()))
def test_a_rendered_turn_is_parsed_back_wherever_it_is_cut(name, content, calls):
    text = reply_text(name, content, calls)
    said = family(name).say(text + END, tools=TOOLS)
    assert (said.text, said.calls) == (content, calls)
    assert said.reasoning == (THOUGHT if name in REASONERS else "")
    assert [(tool, json.loads(text)) for _, _, tool, text in said.streamed] == calls
    assert [index for index, *_ in said.streamed] == list(range(len(calls)))
    assert len({call_id for _, call_id, *_ in said.streamed}) == len(calls)

    said.finished = False
    cuts = range(len(text))
    say = in_chunks(name, [part for at in cuts for part in (text[:at], text[at:])], tools=TOOLS)
    assert all(say([2 * at, 2 * at + 1]) == said for at in cuts)


@pytest.mark.parametrize("name", FAMILIES)
@settings(seeded, max_examples=20)
@given(data=st.data())
def test_damaged_replies_are_parsed_alike_whole_and_by_the_letter(name, data):
    source = reply_text(name, "", CALLS[:1] if name in ("llama", "harmony") else CALLS)
    places = st.integers(0, len(source))
    spans = data.draw(st.lists(st.tuples(places, places), min_size=1, max_size=3))
    text = source[: spans[0][0]] + "".join(source[a:b] for a, b in spans[1:])
    stop = data.draw(st.sampled_from([None, "\n<", "e"]))
    say = in_chunks(name, [text, *text], tools=TOOLS, stop=stop)
    assert say([0]) == say(range(1, len(text) + 1))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_is_cut_short_comes_back_as_text(name):
    text = reply_text(name, "", CALLS[:1])
    cut = text[: text.index("007") + 2]
    said = family(name).say(cut, tools=TOOLS)
    assert said.calls == []
    assert cut.endswith(said.text)
    assert "write" in said.text


@pytest.mark.parametrize("name", FAMILIES)
def test_arguments_stream_before_the_call_is_over(name):
    speaker, text = family(name), reply_text(name, "", CALLS[:1])
    reply = speaker.start(tools=TOOLS)
    deltas = map(reply.push, speaker.ids(text[: text.index("007") + 2]))
    assert "".join(p.arguments for delta in deltas for p in delta.tool_calls).endswith('"00')


NOW = '<tool_call>{"name": "now", "arguments": {}}</tool_call>'
UNFIT = [f'{{"a": {value}}}' for value in ("NaN", "1e999", r'"\ud83e"', "[" * 65 + "]" * 65)]
"""Python reads these, but they could be neither sent to a client nor passed back."""


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ('<tool_call>{"arguments": {"a": 1}, "name": "now"}</tool_call>', [("now", {"a": 1})]),
        ('<tool_call>{"name": "now", "arguments": "{\\"a\\": 1}"}', [("now", {"a": 1})]),
        ('<tool_call>{"name": "now", "arguments": {"a": "1\n2"}}', [("now", {"a": "1\n2"})]),
        ('<tool_call> { "name" : "other" } </tool_', [("other", {})]),
        (NOW.replace("{}", '{"a": "</tool_call>"}'), [("now", {"a": "</tool_call>"})]),
    ],
)
def test_calls_are_read_as_models_write_them(text, calls):
    said = family("hermes").say(text, tools=TOOLS)
    assert (said.text, said.calls) == ("", calls)


@pytest.mark.parametrize(
    "body", ["now()", "{}", '{"name": 3}', '{"name": "now", "arguments": {"a": }}']
    + [f'{{"name": "now", "arguments": {bad}}}' for bad in ('{"a": 1', "[]", *UNFIT)],
)  # fmt: skip
def test_a_malformed_call_is_text_and_spoils_no_other(body):
    broken = f"<tool_call>{body}</tool_call>"
    said = family("hermes").say(f"{broken}\n{NOW}", tools=TOOLS)
    assert (said.text, said.calls) == (broken, [("now", {})])


@pytest.mark.parametrize(
    "text", ['{"name": "Ada", "age": 36}', '{"sum": 3}', "{x", 'A {"name": "now"}']
)
def test_llama_json_that_names_no_tool_is_an_answer(text):
    said = family("llama").say(text, tools=TOOLS)
    assert (said.text, said.streamed) == (text, [])


def test_llama_calls_may_follow_its_python_tag():
    text = '<|python_tag|>{"type": "function", "name": "now", "parameters": {}}; {"name": "now"}'
    said = family("llama").say(text, tools=TOOLS)
    assert (said.text, said.calls) == ("", [("now", {})] * 2)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [STRING, {"type": "null"}]}, "None", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/other"}, "true", "true"),
        ({"type": "integer"}, "many", "many"),
        ({}, "[1]", [1]),
        ({}, "1e999", "1e999"),
    ],
)
def test_an_unquoted_value_takes_its_type_from_the_schema(schema, written, value):
    text = f"</think><tool_call><function=f><parameter=x>{written}</parameter></function>"
    said = family("qwen35").say(text, tools=[tool("f", x=schema, other=STRING)])
    assert said.calls == [("f", {"x": value})]


def test_harmony_messages_go_where_their_headers_say():
    again = "<|end|><|start|>assistant"
    text = (
        f"<|channel|>analysis<|message|>One.{again}<|channel|>analysis<|message|>Two.{again}"
        f"<|channel|>commentary<|message|>Looking.{again}"
        " to=functions.now<|channel|>commentary json<|message|>{}"
    )
    said = family("harmony").say(text, tools=TOOLS)
    assert (said.reasoning, said.text, said.calls) == ("One.\n\nTwo.", "Looking.", [("now", {})])


@pytest.mark.parametrize("opening", ["<think>", "<think>\n", "<think>\n\n"])
def test_reasoning_that_the_prompt_opens_stays_out_of_the_answer(opening):
    metadata = family_metadata("plain")
    metadata["tokenizer.chat_template"] += "{{ " + json.dumps(opening) + " }}"
    said = Speaker(metadata).say("Hm.\n</think>\n\nYes.")
    assert (said.reasoning, said.text) == ("Hm.", "Yes.")


def test_tags_are_text_within_an_answer_and_calls_are_without_tools():
    text = f" Write <think> and </think>, then {NOW}\n"
    assert family("hermes").say(text).text == text


def test_raw_text_is_not_parsed():
    text = "<think>a</think> b"
    assert family("hermes").say(text, prompt="Hi", reasoning_budget=9).text == text


def test_stop_strings_end_only_the_answer():
    said = family("hermes").say(f"<think>now</think>{NOW}Not now.{NOW}", tools=TOOLS, stop="now")
    assert (said.reasoning, said.text, len(said.calls), said.finished) == ("now", "Not ", 1, True)


def test_without_parallel_calls_the_first_ends_the_reply():
    said = family("hermes").say(NOW * 2, tools=TOOLS, parallel_tool_calls=False)
    assert (len(said.streamed), said.finished) == (1, True)


@pytest.mark.parametrize("name", ["plain", "hermes"])
def test_an_end_token_ends_a_reply_unless_it_is_ignored(name):
    assert family(name).say(f"a{END}b").text == "a"
    assert family(name).say(f"a{END}b", ignore_eos=True).text == "ab"


def test_an_empty_delta_is_false():
    assert not Delta()
    assert Delta(reasoning="a")


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [
        ("hermes", "<think>a", " "),
        ("hermes", "a", "\n"),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": "', "x"),
        ("qwen35", "</think><tool_call><function=plot><parameter=points>", "1"),
    ],
)
def test_a_token_costs_the_same_late_in_a_reply(name, start, unit):
    speaker = Speaker(family_metadata(name, [unit * 1000]))

    def seconds(count):
        ids = speaker.ids(start) + speaker.ids(unit * 1000) * count
        reply = speaker.start(tools=TOOLS)
        for token in ids:
            reply.push(token)
        return min(timeit.repeat(lambda: reply.push(ids[-1]), number=1, repeat=30))

    assert seconds(1000) < 8 * seconds(2)
