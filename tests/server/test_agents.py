"""Requests in the shapes that coding agents send."""

import json
import re

import anthropic
import jsonschema
import pytest

from ferrule.server.anthropic_body import MessagesBody
from ferrule.server.bodies import Sampling
from ferrule.server.responses_body import ResponsesBody
from ferrule.server.routes import BODIES, Embed, NativeEmbed
from tests.models.tiny import TEMPLATE
from tests.server.servers import LETTERS, NUMBER, QUESTION, serving

CHAT = "/v1/chat/completions"
FILLING = Sampling, Embed, NativeEmbed
STRICT = """{% for m in messages[1:] if m.role == "system" -%}
{{ raise_exception("System first.") }}{% endfor %}"""


def turns(text):
    roles = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
    return [{"role": roles[x], "content": f"{at}"} for at, x in enumerate(text)]


def prompt(server, messages, **rest):
    status, found = server.call("/apply-template", {"messages": messages} | rest)
    assert status == 200, found
    return found["prompt"].replace("<s>", "").removesuffix("<|end|>bot:").split("<|end|>")


def test_system_messages_anywhere(server, path, tmp_path):
    assert prompt(server, turns("sdusu")) == ["system:0\n\n1", "user:2", "system:3", "user:4"]
    (template := tmp_path / "t.jinja").write_text(STRICT + TEMPLATE)
    with serving(path, "--chat-template-file", template) as strict:
        assert prompt(strict, turns("sdudu")) == ["system:0\n\n1", "user:2\n\n3\n\n4"]
        assert prompt(strict, turns("uasu")) == ["user:0", "assistant:1", "user:2\n\n3"]
        assert strict.call("/v1/responses", {"input": turns("dud"), "max_tokens": 1})[0] == 200


def test_a_stamp_that_changes_does_not_spoil_the_prefix(server):
    def usage(stamp):
        header = f"x-anthropic-billing-header: cc_version=2.1; cc_entrypoint=cli; cch={stamp};"
        system = [{"type": "text", "text": text} for text in (header, "Be brief. " * 20)]
        body = {"system": system, "messages": QUESTION, "max_tokens": 1}
        return server.call("/v1/messages", body)[1]["usage"]

    assert [usage(stamp)["cache_read_input_tokens"] for stamp in ("a5145", "ef01a")] == [0, 192]


def test_a_call_that_was_cut_short_or_malformed_may_be_passed_back(server):
    def history(arguments):
        calls = [{"id": "a", "function": {"name": "ring", "arguments": arguments}}]
        result = {"role": "tool", "tool_call_id": "a", "content": "Bad JSON."}
        return [*QUESTION, {"role": "assistant", "tool_calls": calls}, result]

    for bad in '{"number": 1', "null", "[]", '{"x": 1e999}', r'{"x": "\ud83d"}', "[" * 9999:
        assert prompt(server, history(bad)) == prompt(server, history("{}"))
    assert prompt(server, history('{"number": 1}')) != prompt(server, history("{}"))


@pytest.mark.parametrize("null", ["max_completion_tokens", "max_tokens"])
def test_a_null_does_not_hide_another_name(server, null):
    body = {"messages": QUESTION, "logit_bias": LETTERS, null: None, "n_predict": 3}
    assert server.call(CHAT, body)[1]["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize("content", [None, [{"type": "tool_reference", "tool_name": "ring"}]])
def test_hosted_tools_and_other_results_and_an_output_format(server, content):
    use = {"type": "tool_use", "id": "a", "name": "ring", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": content}
    later = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    body = {
        "messages": QUESTION + later,
        "tools": [{"type": "web_search_20250305", "name": "web_search"}],
        "output_format": {"type": "json_schema", "schema": NUMBER},
        "seed": 1,
    }
    (block,) = server.call("/v1/messages?beta=true", body)[1]["content"]
    jsonschema.validate(json.loads(block["text"]), NUMBER)


def test_a_conversation_far_beyond_the_context_can_be_counted(server):
    body = {"messages": [{"role": "user", "content": "a " * 100_000}]}
    assert server.call("/v1/messages/count_tokens", body) == (200, {"input_tokens": 200_012})
    message = server.call("/v1/messages", body)[1]["error"]["message"]
    assert re.search(r"\b200,?0\d\d tokens.* 2,?048", message)


def test_the_stop_string_that_starts_first_is_named(server):
    body = {"prompt": "a", "grammar": 'root ::= "xabcd"', "stop": ["bc", "abc"]}
    _, found = server.call("/completion", body)
    assert (found["content"], found["stopping_word"]) == ("x", "abc")


def answered(*contents):
    """A call for each content, and their results in the opposite order."""
    ids = [f"call{at}" for at in range(len(contents))]
    uses = [{"type": "tool_use", "id": id, "name": "ring", "input": {}} for id in ids]
    results = [
        {"type": "tool_result", "tool_use_id": id, "content": content}
        for id, content in zip(ids, contents, strict=True)
    ]
    later = [{"role": "assistant", "content": uses}, {"role": "user", "content": results[::-1]}]
    return QUESTION + later


def rendered(server, messages):
    body = MessagesBody.model_validate_json(json.dumps({"messages": messages}))
    return "|".join(prompt(server, body.chat().messages))


def test_results_are_put_in_the_order_of_their_calls(server):
    assert re.findall(r"R\d", rendered(server, answered("R0", "R1", "R2"))) == ["R0", "R1", "R2"]


def test_a_result_that_the_model_cannot_read_does_not_end_the_session(server, claude):
    image = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    history = answered([image], [image | {"type": "document"}])
    assert re.findall(r"\[(\w+) left out", rendered(server, history)) == ["image", "document"]
    assert claude.messages.create(model="any", messages=history, max_tokens=1).stop_reason


def test_a_file_in_a_result_is_left_out_on_openais_routes(server):
    file = {"type": "input_file", "file_data": "AAAA"}
    call = {"type": "function_call", "call_id": "a", "name": "ring", "arguments": "{}"}
    items = [*QUESTION, call, {"type": "function_call_output", "call_id": "a", "output": [file]}]
    *earlier, result = (
        ResponsesBody.model_validate_json(json.dumps({"input": items})).chat().messages
    )
    shown = prompt(server, [*earlier, result | {"content": [{"type": "file", "file": {}}]}])
    assert shown == prompt(server, [*earlier, result]) and "[document left out" in shown[-1]
    assert server.call("/v1/responses", {"input": [{"role": "user", "content": [file]}]})[0] == 400


def test_a_pdf_beside_a_result_and_a_history_that_is_only_counted(server, claude):
    history = answered("R0")
    history[-1]["content"].append({"type": "document", "source": {"type": "base64", "data": ""}})
    assert "[document left out" in rendered(server, history)
    assert claude.messages.count_tokens(model="any", messages=history[:-1]).input_tokens


def test_results_keep_their_order_where_ids_repeat(server):
    calls = [{"id": id, "function": {"name": "f", "arguments": "{}"}} for id in "aba"]
    results = [
        {"role": "tool", "tool_call_id": id, "content": f"R{n}"} for n, id in enumerate("aba")
    ]
    shown = prompt(server, [*QUESTION, {"role": "assistant", "tool_calls": calls}, *results])
    assert re.findall(r"R\d", "".join(shown)) == ["R0", "R1", "R2"]


def test_documents_and_what_hosted_tools_left(server, claude):
    def asking(**source):
        document = {"type": "document", "title": "T", "source": source}
        searched = {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {}}
        earlier = {"role": "assistant", "content": [searched, {"type": "text", "text": "A"}]}
        return [*QUESTION, earlier, {"role": "user", "content": [document]}]

    blocks = [{"type": "text", "text": "Words"}]
    for messages in asking(type="text", data="Words"), asking(type="content", content=blocks):
        assert rendered(server, messages) == "user:Hi|assistant:A|user:T\n\nWords"
    with pytest.raises(anthropic.BadRequestError, match="reads no PDF"):
        claude.messages.create(model="any", messages=asking(type="base64", data=""), max_tokens=1)


def test_a_stream_starts_with_the_usage_that_it_ends_with(claude):
    messages = [{"role": "user", "content": "Usage " * 20}]
    for cached in 0, 128:
        events = [
            *claude.messages.create(model="any", messages=messages, max_tokens=1, stream=True)
        ]
        for usage in events[0].message.usage, events[-2].usage:
            assert (usage.input_tokens, usage.cache_read_input_tokens) == (132 - cached, cached)


@pytest.mark.parametrize("text", ["a" * 3000, "a " * 100_000], ids=["over", "far over"])
@pytest.mark.parametrize("route", [x for x, kind in BODIES.items() if issubclass(kind, FILLING)])
def test_an_overflow_is_worded_as_agents_look_for_it(server, route, text):
    field = "prompt" if route.endswith(("completion", "completions")) else "input"
    body = {"messages": [{"role": "user", "content": text}], field: text}
    status, found = server.call(route, body)
    if route.endswith(("count_tokens", "apply-template")):
        assert status == 200
        return
    error = found["error"]
    assert status == 400 and error["message"].startswith("prompt is too long: ")
    assert len(text) > 3000 or re.match(r"[a-z ]+: 30\d\d tokens > 2048 maximum", error["message"])
    assert route == "/v1/messages" or error["code"] == "context_length_exceeded"


def test_half_an_emoji_is_replaced(server):
    text = "\ud83d 🦙 \\ud83d \udc00"
    assert prompt(server, [{"role": "user", "content": text}]) == ["user:\ufffd 🦙 \\ud83d \ufffd"]
