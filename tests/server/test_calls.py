"""Tool calls as coding agents offer them, get them and pass them back."""

import json
from unittest import mock

import anthropic
import openai
import pytest
from openai.types import responses

from ferrule.engine.results import Piece, Result, Stats
from ferrule.server.answers import Ordering
from ferrule.server.responses_answer import ResponsesDialect
from ferrule.server.responses_body import ResponsesBody
from ferrule.server.responses_tools import CustomInput
from ferrule.text import ToolCall, ToolCallPiece
from tests.server.servers import LETTERS, NUMBER, QUESTION
from tests.server.test_clients import both_ways, chat, message
from tests.server.test_responses import respond
from tests.text.families import family

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
SEEDED = {"seed": 1, "logit_bias": LETTERS, "reasoning_budget_tokens": 0}
RING = {"type": "function", "name": "ring", "parameters": NUMBER}
MINE = {"type": "namespace", "name": "mcp__mine", "description": "Mine.", "tools": [RING]}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch"'}
PATCH = {"type": "custom", "name": "apply_patch", "format": GRAMMAR}


@pytest.mark.parametrize("limit", range(50, 76, 2))
def test_a_call_that_is_cut_short_is_streamed_once(oai, claude, limit):
    read = {"name": "Read", "parameters": PATH}
    asked = {"tool_choice": "required", "extra_body": SEEDED}
    tools = [{"name": "Read", "input_schema": PATH}]
    found = message(
        claude, True, max_tokens=limit, tools=tools, **asked | {"tool_choice": {"type": "any"}}
    )
    assert ([x.type for x in found.content], found.stop_reason) == (["tool_use"], "max_tokens")
    tools = [{"type": "function"} | read]
    (call,) = respond(oai, True, input="Hi", max_output_tokens=limit, tools=tools, **asked).output
    assert (call.type, call.status) == ("function_call", "incomplete")
    tools = [{"type": "function", "function": read}]
    (choice,) = chat(oai, True, max_tokens=limit, tools=tools, **asked).choices
    assert (choice.message.content, len(choice.message.tool_calls)) == ("", 1)


@pytest.mark.parametrize(
    ("ending", "status"), [("}", "completed"), ("", "incomplete"), (', "more": 1}', "incomplete")]
)
def test_a_streamed_call_is_completed_only_if_the_result_has_it(ending, status):
    text = f'<tool_call>{{"name": "ring", "arguments": {{"number": 1}}{ending}\n</tool_call>Done.'
    reply = family("hermes").start(tools=[{"name": "ring", "parameters": NUMBER}])
    deltas = [*map(reply.push, family("hermes").ids(text)), reply.flush()]
    dialect, ordering = ResponsesDialect(mock.Mock(), ResponsesBody(input="Hi")), Ordering()
    pieces = [Piece(x.text, tool_calls=[*x.tool_calls]) for x in deltas]
    events = [
        x for piece in pieces for part in ordering.pieces(piece) for x in dialect.events(part)
    ]
    (call,) = [x["item"] for x in events if x["type"] == "response.output_item.done"]
    assert (call["status"], call["arguments"]) == (status, '{"number": 1}')
    assert len(reply.tool_calls) == (status == "completed")


def test_a_tool_is_echoed_as_json_whatever_it_holds(server):
    body = {"input": "Hi", "max_tokens": 1, "tools": [{"type": "web_search", "x": float("nan")}]}
    assert server.call("/v1/responses", body)[1]["tools"] == [{"type": "web_search", "x": None}]


def test_nothing_comes_between_a_calls_fragments():
    def sent(*pieces):
        ordering = Ordering()
        parts = [part for piece in pieces for part in ordering.pieces(piece)]
        return [x for p in parts for x in (p.text, *(c.arguments for c in p.tool_calls)) if x]

    def piece(text, *calls, whole=None):
        ended = [ToolCall(id, "f", {}) for id in whole or ()]
        result = None if whole is None else Result("", [], "length", Stats(0, 0, 0), "", ended)
        return Piece(text, result, "", [ToolCallPiece(0, x[0], "f", x) for x in calls])

    assert sent(piece("T", "a1"), piece("U", "a2", "b1")) == ["T", "a1", "a2", "U", "b1"]
    assert sent(piece("", "a1"), piece("again", "a2", whole="")) == ["a1", "a2"]
    assert sent(piece("", "a1"), piece("U", "a2", "b1", whole="a")) == ["a1", "a2", "U"]
    assert sent(piece("", "a1"), piece("T"), piece("U", whole="")) == ["a1", "T", "U"]


@both_ways
def test_a_call_names_its_namespace(oai, streamed):
    choice = {"type": "function", "name": "ring"}
    asked = {"tool_choice": choice, "parallel_tool_calls": False, "extra_body": SEEDED}
    response = respond(oai, streamed, input="Hi", tools=[MINE], **asked)
    call = responses.ResponseFunctionToolCall.model_validate(response.output[0].to_dict())
    assert (call.namespace, call.name, call.status) == ("mcp__mine", "ring", "completed")
    assert [tool.to_dict() for tool in response.tools] == [MINE]


@both_ways
def test_a_custom_tool_gets_text(oai, streamed):
    asked = {"tool_choice": {"type": "custom", "name": "apply_patch"}, "parallel_tool_calls": False}
    asked["extra_body"] = SEEDED | {"logit_bias": LETTERS | {1: 100}}  # 1 is a quotation mark.
    response = respond(oai, streamed, input="Hi", tools=[RING, PATCH], **asked)
    (item,) = response.output
    call = responses.ResponseCustomToolCall.model_validate(item.to_dict())
    assert (call.name, call.input.isalpha(), response.status) == ("apply_patch", True, "completed")


@pytest.mark.parametrize("size", [1, 5, 1000])
@pytest.mark.parametrize("text", ["", '*** Begin\n"a"\\ \t\0é😀😀\\u1'])
def test_a_custom_tools_text_is_decoded_as_it_comes(text, size):
    def decoded(arguments):
        custom = CustomInput()
        parts = [custom.feed(arguments[at : at + size]) for at in range(0, len(arguments), size)]
        return "".join(parts) + custom.feed("", last=True)

    for ascii in False, True:
        whole = json.dumps({"input": text, "more": "x" * 99}, ensure_ascii=ascii)
        assert decoded(whole) == text
        assert all(text.startswith(decoded(whole[:cut])) for cut in range(len(whole)))
    assert decoded(other := json.dumps({"patch": text})) == other


def test_the_model_sees_its_calls_under_the_names_that_it_is_offered():
    items = [
        *QUESTION,
        {"type": "web_search_call", "id": "ws", "status": "completed"},
        {"type": "function_call", "call_id": "a", "namespace": "mcp__mine", "name": "ring"}
        | {"arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "apply_patch", "input": "P"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Done."},
    ]
    body = ResponsesBody.model_validate_json(json.dumps({"input": items, "tools": [MINE, PATCH]}))
    ring, patch = (tool["function"] for tool in body.options()["tools"])
    _, reply, result = body.chat().messages
    assert [call["function"] for call in reply["tool_calls"]] == [
        {"name": ring["name"], "arguments": "{}"},
        {"name": patch["name"], "arguments": {"input": "P"}},
    ]
    assert (ring["name"], result["content"]) == ("mcp__mine__ring", "Done.")
    assert GRAMMAR["definition"] in patch["parameters"]["properties"]["input"]["description"]


def test_a_hosted_tool_cannot_be_forced(oai, claude):
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    for choice in {"type": "tool", "name": "web_search"}, {"type": "any"}:
        with pytest.raises(anthropic.BadRequestError, match="no hosted tools") as error:
            message(claude, False, tools=tools, tool_choice=choice)
        assert "function" not in error.value.message
    for choice in {"type": "web_search"}, "required":
        with pytest.raises(openai.BadRequestError, match="no hosted tools"):
            respond(oai, False, input="Hi", tools=[{"type": "web_search"}], tool_choice=choice)
