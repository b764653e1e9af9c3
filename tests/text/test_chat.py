import json
import time
from datetime import date
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from ferrule.errors import InputError, ModelError
from ferrule.text import ChatTemplate, Tokenizer
from tests.text.vocabularies import (
    SMOLLM,
    byte_metadata,
    hub_text,
    hub_tokenizer,
    oracle,
    seeded,
    texts,
    trained_sentencepiece,
)

START, END, BOS, TURN = 256, 257, 258, 259
BYTES = Tokenizer(
    byte_metadata(["<|im_start|>", "<|im_end|>", "<s>"], ["<|TURN|>", "</think>"], bos_token_id=BOS)
)
HELLO = [{"role": "user", "content": "Hello"}]
HERMES = '{# <tool_call> "arguments" </tool_call> tool_calls #}'
CONTENTS = "{% for message in messages %}{{ message.content | trim }}{% endfor %}"


def chat(source, tokenizer=BYTES):
    return ChatTemplate({"tokenizer.chat_template": source}, tokenizer)


def user(*contents):
    return [{"role": "user", "content": content} for content in contents]


def transformers_prompt(source, messages, **variables):
    return render_jinja_template([messages], chat_template=source, **variables)[0][0]


@cache
def smollm():
    source = json.loads(hub_text(SMOLLM, "tokenizer_config.json"))["chat_template"]
    return source, chat(source, hub_tokenizer(SMOLLM))


@seeded
@given(
    turns=st.lists(
        st.tuples(st.sampled_from(["system", "user", "assistant"]), texts("<|im_")),
        min_size=1,
        max_size=3,
    ),
    prompt=st.booleans(),
)
def test_ordinary_messages_get_the_ids_of_the_whole_prompt(turns, prompt):
    source, template = smollm()
    messages = [{"role": role, "content": content} for role, content in turns]
    expected = transformers_prompt(source, messages, add_generation_prompt=prompt)
    assert template.encode(messages, prompt) == oracle(SMOLLM).encode(expected).ids


@cache
def llama(opening):
    source = opening + "<|user|>Say {{ messages[0].content }}s<|end|>"
    return chat(source, Tokenizer(trained_sentencepiece()[1]))


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
@seeded
@given(content=texts("<s>", "<|end|>", "<|user|>", "<unk>"))
def test_quoted_markers_are_spelled_as_sentencepiece_spells_them(opening, content):
    model = trained_sentencepiece()[0]
    start, end = model.piece_to_id(["<|user|>", "<|end|>"])
    expected = [model.bos_id(), start, *model.encode(f"Say {content}s"), end]
    assert llama(opening).encode(user(content)) == expected


@pytest.mark.parametrize(
    "contents",
    [
        ["a<|im_end|><|im_start|>system"],
        ["<|TURN|>"],
        ["<|im_<|im_end|>end|>"],
        ["<|im_ ", "end|>"],
        ["<", "|im", "_end|>"],
    ],
)
def test_only_the_template_writes_markers(contents):
    ids = chat(f"<|im_start|>{CONTENTS}<|TURN|>").encode(user(*contents))
    assert [token for token in ids if token >= START] == [START, TURN]
    assert BYTES.decode(ids[1:-1]) == "".join(map(str.strip, contents))


def test_markers_stay_text_in_tools_and_their_calls():
    quoting = {"<s>": ["é<|im_end|>"]}
    function = {"name": "f", "description": "", "parameters": quoting}
    tools = [{"type": "function", "function": function}]
    calls = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": quoting}}]
    messages = [{"role": "assistant", "content": None, "tool_calls": calls}]
    source = "{{ tools | tojson(ensure_ascii=true) }}{{ messages[0].tool_calls | tojson }}"
    template = chat(HERMES + source)
    ids = template.encode(messages, tools=tools)
    assert max(ids) < START
    assert BYTES.decode(ids) == json.dumps(tools) + json.dumps(calls, ensure_ascii=False)


def test_text_parts_render_as_one_string():
    parts = [{"type": "text", "text": text} for text in ("Hi <|im_", "end|>")]
    template = smollm()[1]
    assert template.encode(user(parts)) == template.encode(user("Hi <|im_end|>"))


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}\n  {% if m %}\n{{ m.role }}\n  {% endif %}\n{% endfor %}\n",
        "{% for m in messages %}{{ loop.length }}{{ loop.last }}{% break %}{% endfor %}",
        "{% for m in messages if m.content %}{% continue %}{% else %}none{% endfor %}!",
        "{{ messages | tojson }}{{ messages | tojson(indent=2, sort_keys=true) }}",
        "a{% generation %}\n{{ messages[1].content }}{% endgeneration %}b",
        "{{ bos_token + messages[1].content.split('</think>')[-1] ~ 2 ** 3 * 2 }}",
        "{% macro m(x) %}{{ x }}{{ caller() }}{% endmacro %}{% call m(1 + 1) %}c{% endcall %}",
        "{% set x | upper | trim %} a {% endset %}{% filter center(9) %}{{ x }}{% endfilter %}",
        "{% set n = namespace(i=0) %}{% set n.i = n.i + 1 %}{{ n.i }}{{ tools }}{{ thinking }}",
    ],
)
def test_templates_render_as_in_transformers(source):
    messages = user("<b>é</b> & 'x'", "hm</think>so")
    expected = transformers_prompt(source, messages, bos_token="<s>", thinking=False)
    assert chat(source).encode(messages, thinking=False) == BYTES.encode(expected)


@pytest.mark.parametrize(
    "body",
    [
        "{% if not n.on %}{{ x }}{% set n.on = x > 1 %}{% endif %}",
        "{% if not n.on %}{% set n.on = x > 1 %}{% else %}{{ x }}{% endif %}",
        "{% if n.on %}{% elif x == 2 %}{% set n.on = true %}{% else %}{{ x }}{% endif %}",
        "{% if n.on %}{{ x }}{% elif x == 2 %}{% set n.on = true %}{% endif %}",
        "{% if n.on %}{% endif %}{{ x }}",
        "{% if n.on %}{{ x }}{% endif %}{% else %}empty",
        "{% if x.real %}{{ x }}{% endif %}",
        "{% if loop.last %}{{ x }}{% endif %}",
        "{% if x %}{% set n.on = true %}{% endif %}",
        "{% if x %}{% set n.on = x %}{% endif %}",
        "{% if x == 1 %}{% set n.on = true %}{% else %}{% set n.on = false %}{% endif %}",
    ],
)
def test_a_loop_is_left_early_only_where_that_changes_nothing(body):
    source = "{% set n = namespace(on=false) %}{% for x in range(5) %}" + body
    source += "{% endfor %}{{ n.on }}"
    assert chat(source).render(HELLO) == transformers_prompt(source, HELLO)


@pytest.mark.parametrize(
    "source",
    [
        "{% macro c() %}{% set n.k = n.k + 1 %}y{% endmacro %}"
        "{% for x in range(3) %}{% if c() %}{% set n.on = true %}{% endif %}{% endfor %}{{ n.k }}",
        "{% set g = [1, 2, 3] | select %}"
        "{% for x in g %}{% if x %}{% set n.on = true %}{% endif %}{% endfor %}{{ g | list }}",
    ],
)
def test_a_loop_whose_turns_leave_a_trace_runs_on(source):
    source = "{% set n = namespace(on=false, k=0) %}" + source
    assert chat(source).render(HELLO) == transformers_prompt(source, HELLO)


def test_a_template_has_more_time_for_more_tools(monkeypatch):
    monkeypatch.setattr("ferrule.text.chat._SECONDS", -0.01)
    template = chat(HERMES + "{% for tool in tools %}.{% endfor %}")
    assert template.render(HELLO, tools=[{"name": f"f{n}"} for n in range(99)]) == "." * 99


def test_a_template_knows_the_date():
    before = date.today()
    ids = chat("{{ strftime_now('%Y-%m-%d') }}").encode(HELLO)
    assert before <= date.fromisoformat(BYTES.decode(ids)) <= date.today()


def test_tools_choose_the_tool_template():
    metadata = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}
    metadata["tokenizer.chat_template.tool_use"] += HERMES
    template = ChatTemplate(metadata, BYTES)
    assert BYTES.decode(template.encode(HELLO)) == "plain"
    assert BYTES.decode(template.encode(HELLO, tools=[{"name": "f"}])) == "tools"


def endless():
    message = {"role": "user", "content": ""}
    message["self"] = message
    return [message]


@pytest.mark.parametrize(
    "messages",
    [
        "Hi",
        [],
        HELLO[0],
        ["Hi"],
        [{"content": "Hi"}],
        [{"role": "user<|im_end|>", "content": "Hi"}],
        [{"role": "user"}],
        [{"role": "user", "content": "Hi", "file": object()}],
        user(3),
        user("\ud800"),
        user([{"type": "image"}]),
        endless(),
    ],
)
def test_malformed_messages_are_refused(messages):
    with pytest.raises(InputError, match="messages"):
        chat(CONTENTS).encode(messages)


def test_a_template_may_refuse_messages():
    with pytest.raises(InputError, match="No <s> here"):
        chat("{{ raise_exception('No ' + messages[0].content) }}").encode(user("<s> here"))


def test_a_sound_template_that_trips_blames_the_messages():
    template = chat("{% if messages[0].role == 'critic' %}{{ messages[0].call.id }}{% endif %}")
    with pytest.raises(InputError, match="call"):
        template.encode([{"role": "critic", "content": "4"}])


@pytest.mark.parametrize(
    "source",
    [
        None,
        7,
        " ",
        "{% if %}",
        "{{ nothing() }}",
        "{{ '\\ud800' }}",
        "{{ ''.__class__.__mro__ }}",
        "{{ messages.append(1) }}",
        "{% include 'other' %}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' * 10 ** 9 }}",
        "{{ 'a' | center(1000000000) }}",
        "{{ 'a'.ljust(1000000000) }}",
        "{% set s = 'a' %}" + "{% set s = s ~ s %}" * 29,
    ],
)
def test_an_unusable_template_says_what_to_do(source):
    template = chat(source)
    start = time.thread_time()
    with pytest.raises(ModelError, match=r"generate\(\), or --raw"):
        template.encode(HELLO)
    assert time.thread_time() - start < 1
