"""Requests in the shapes that coding agents send."""

import json

import jsonschema
import pytest

from tests.models.tiny import TEMPLATE
from tests.server.servers import LETTERS, NUMBER, QUESTION, serving

CHAT = "/v1/chat/completions"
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


def test_a_call_that_was_cut_short_may_be_passed_back(server):
    def history(arguments):
        calls = [{"id": "a", "function": {"name": "ring", "arguments": arguments}}]
        result = {"role": "tool", "tool_call_id": "a", "content": "Bad JSON."}
        return [*QUESTION, {"role": "assistant", "tool_calls": calls}, result]

    assert prompt(server, history('{"number": 1')) == prompt(server, history("{}"))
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
    assert "about 200,0" in message and "2,048" in message


def test_the_stop_string_that_starts_first_is_named(server):
    body = {"prompt": "a", "grammar": 'root ::= "xabcd"', "stop": ["bc", "abc"]}
    _, found = server.call("/completion", body)
    assert (found["content"], found["stopping_word"]) == ("x", "abc")
