"""Random weights know no format, so whatever is valid here was enforced."""

import json
import re

import jsonschema
import pytest

from ferrule import runtime
from ferrule.errors import InputError
from tests.models.tiny import TEMPLATE, write_llama
from tests.text.families import QUESTION, tool

SCHEMA = {
    "type": "object",
    "properties": {"name": {"$ref": "#/$defs/word"}, "age": {"enum": [7, 70]}},
    "required": ["name", "age"],
    "$defs": {"word": {"type": "string", "maxLength": 5}},
}
TOOLS = [tool("ring", ["number"], number={"type": "integer", "minimum": 0, "maximum": 999})]
SAMPLING = {"max_tokens": 400, "temperature": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "thinker.gguf"
    source = TEMPLATE + "{% if thinks %}<think>{% endif %}"
    with runtime.load(write_llama(path, metadata={"tokenizer.chat_template": source})) as loaded:
        yield loaded


@pytest.mark.parametrize("seed", range(3))
def test_generated_text_follows_its_grammar(model, seed):
    options = {"seed": seed, **SAMPLING}
    result = model.generate("Who?", json_schema=SCHEMA, **options)
    jsonschema.validate(json.loads(result.text), SCHEMA)
    assert result.finish_reason == "stop"
    for result in model.generate_batch(["a", "b"], regex=r"\d{3}-[é🦙]", **options):
        assert re.fullmatch(r"\d{3}-[é🦙]", result.text)
    text = model.generate("a", grammar='root ::= "(" root ")" | [x-z]', **options).text
    assert re.fullmatch(r"\(*[x-z]\)*", text)
    assert text.count("(") == text.count(")")


def test_a_budget_closes_the_reasoning_and_a_schema_shapes_the_answer(model):
    options = {"reasoning_budget": 8, "reasoning_budget_message": " Enough.", "seed": 1, **SAMPLING}
    options |= {"json_schema": SCHEMA, "template_variables": {"thinks": True}}
    result = model.chat(QUESTION, **options)
    assert result.reasoning.endswith(" Enough.")
    jsonschema.validate(json.loads(result.text), SCHEMA)
    pieces = list(model.chat(QUESTION, stream=True, **options))
    assert "".join(piece.reasoning for piece in pieces) == result.reasoning
    assert "".join(piece.text for piece in pieces) == result.text


def test_a_required_call_streams_and_can_be_passed_back(model):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    pieces = list(model.chat(QUESTION, stream=True, reasoning_budget=0, **options, **SAMPLING))
    result = pieces[-1].result
    (call,) = result.tool_calls
    assert (call.name, result.text, result.finish_reason) == ("ring", "", "tool_calls")
    jsonschema.validate(call.arguments, TOOLS[0]["function"]["parameters"])
    fragments = [part.arguments for piece in pieces for part in piece.tool_calls]
    assert json.loads("".join(fragments)) == call.arguments

    turns = [
        {"role": "assistant", "content": result.text, "tool_calls": result.tool_calls},
        {"role": "tool", "tool_call_id": call.id, "content": "Busy."},
    ]
    prompt = model.detokenize(model.chat(QUESTION + turns, tools=TOOLS, max_tokens=1).prompt)
    assert prompt.index(json.dumps(call.arguments)) < prompt.index("Busy.")


def test_a_stream_is_refused_before_it_is_read(model):
    with pytest.raises(InputError, match="uniqueItems"):
        model.chat(QUESTION, stream=True, json_schema={"uniqueItems": True})
