"""OpenAI's responses API through its official client."""

import json

import jsonschema
import openai
import pytest

from tests.server.servers import LETTERS, NUMBER, QUESTION

SEEDED = {"seed": 1, "logit_bias": LETTERS}
TOOL = {"type": "function", "name": "ring", "parameters": NUMBER}

both_ways = pytest.mark.parametrize("streamed", [False, True])


def respond(oai, streamed, **options):
    """A stream's deltas must add up to the response that ends it."""
    if not streamed:
        return oai.responses.create(model="any", **options)
    with oai.responses.stream(model="any", **options) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == [*range(len(events))]
    response = events[-1].response
    for index, item in enumerate(response.output):
        deltas = [x.delta for x in events if x.type.endswith(".delta") and x.output_index == index]
        filling = {"function_call": "arguments", "custom_tool_call": "input"}.get(item.type)
        whole = getattr(item, filling) if filling else item.content[0].text
        assert "".join(deltas) == whole
    return response


@both_ways
def test_a_response(oai, model, streamed):
    expected = model.chat([{"role": "system", "content": "A"}, *QUESTION], max_tokens=9, **SEEDED)
    options = {"instructions": "A", "input": "Hi", "max_output_tokens": 9, "extra_body": SEEDED}
    response = respond(oai, streamed, **options)
    assert (response.output_text, response.status) == (expected.text, "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert (response.usage.input_tokens, response.usage.output_tokens) == (len(expected.prompt), 9)


@both_ways
def test_a_format(oai, streamed):
    text = {"format": {"type": "json_schema", "name": "n", "schema": NUMBER}}
    response = respond(oai, streamed, input="Hi", text=text, extra_body={"seed": 1})
    assert response.status == "completed"
    jsonschema.validate(json.loads(response.output_text), NUMBER)


@both_ways
def test_reasoning_and_a_call_that_are_passed_back(oai, model, streamed):
    response = respond(
        oai,
        streamed,
        input=QUESTION,
        tools=[TOOL, {"type": "web_search"}],
        tool_choice={"type": "function", "name": "ring"},
        reasoning={"effort": "low"},
        extra_body=SEEDED | {"reasoning_budget_tokens": 5},
    )
    thought, call = response.output
    assert (len(thought.content[0].text), call.name, response.status) == (5, "ring", "completed")
    jsonschema.validate(json.loads(call.arguments), NUMBER)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Busy."}
    items = [*QUESTION, *(item.model_dump(exclude_none=True) for item in response.output), result]
    again = respond(oai, streamed, input=items, max_output_tokens=9, extra_body=SEEDED)
    calls = [{"id": call.call_id, "function": {"name": "ring", "arguments": call.arguments}}]
    history = [
        *QUESTION,
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": call.call_id, "content": "Busy."},
    ]
    assert again.output_text == model.chat(history, max_tokens=9, **SEEDED).text


def test_what_needs_a_stored_response_is_refused(oai):
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        oai.responses.create(model="any", input="Hi", previous_response_id="resp_1")
