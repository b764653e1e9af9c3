"""The official clients against a real server, with the library's own answers as the reference."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import jsonschema
import numpy as np
import openai
import pytest

from tests.server.servers import LETTERS, NUMBER, QUESTION

TOOL = {"type": "function", "function": {"name": "ring", "parameters": NUMBER}}
SEEDED = {"seed": 1, "logit_bias": LETTERS}


def chat(oai, streamed, messages=QUESTION, **options):
    if not streamed:
        return oai.chat.completions.create(model="any", messages=messages, **options)
    options["stream_options"] = {"include_usage": True}
    with oai.chat.completions.stream(model="any", messages=messages, **options) as stream:
        return stream.until_done().current_completion_snapshot


def message(claude, streamed, messages=QUESTION, max_tokens=300, **options):
    options |= {"model": "any", "messages": messages, "max_tokens": max_tokens}
    if not streamed:
        return claude.messages.create(**options)
    with claude.messages.stream(**options) as stream:
        return stream.get_final_message()


both_ways = pytest.mark.parametrize("streamed", [False, True])


@both_ways
def test_a_chat_completion(oai, model, streamed):
    messages = [{"role": "user", "content": f"{streamed} " * 20}]
    expected = model.chat(messages, max_tokens=9, logprobs=2, **SEEDED)
    options = {"max_completion_tokens": 9, "logprobs": True, "top_logprobs": 2, **SEEDED}
    first, again = (chat(oai, streamed, messages, **options) for _ in range(2))
    (choice,), usage = again.choices, again.usage
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(expected.prompt), 9)
    assert [x.usage.prompt_tokens_details.cached_tokens for x in (first, again)] == [
        0,
        (len(expected.prompt) - 1) // 32 * 32,
    ]
    assert [(x.token, x.logprob, len(x.top_logprobs)) for x in choice.logprobs.content] == [
        (letter, x.logprob, 2) for letter, x in zip(expected.text, expected.logprobs, strict=True)
    ]


@both_ways
def test_a_call_that_is_passed_back(oai, streamed):
    (choice,) = chat(oai, streamed, tools=[TOOL], tool_choice="required", seed=1).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "ring")
    jsonschema.validate(json.loads(call.function.arguments), NUMBER)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Busy."}
    history = [*QUESTION, choice.message, result]
    assert (
        chat(oai, streamed, history, tools=[TOOL], max_tokens=2, **SEEDED)
        .choices[0]
        .message.content
    )


@both_ways
def test_reasoning_and_a_response_format(oai, streamed):
    thinking = {"reasoning_budget_tokens": 0, "reasoning_budget_message": "No time."}
    thinking["chat_template_kwargs"] = {"enable_thinking": True}
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": NUMBER}}
    (choice,) = chat(oai, streamed, response_format=form, seed=1, extra_body=thinking).choices
    assert (choice.message.reasoning_content, choice.finish_reason) == ("No time.", "stop")
    jsonschema.validate(json.loads(choice.message.content), NUMBER)


@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize("prompt", ["a\0b", ["a\0b"], [64, 188, 65], [[64, 188, 65]]])
def test_a_text_completion(oai, model, prompt):
    text = model.generate("a\0b", max_tokens=20, **SEEDED).text
    options = {"model": "any", "prompt": prompt, "max_tokens": 20, "stop": text[9:13], **SEEDED}
    (choice,) = oai.completions.create(**options).choices
    chunks = oai.completions.create(stream=True, **options)
    assert (choice.text, choice.finish_reason) == (text[:9], "stop")
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[:9]


def test_many_clients_at_once(oai, model):
    def answer(seed):
        options = {"seed": seed, "logit_bias": LETTERS, "max_tokens": 40}
        found = chat(oai, seed % 2, **options).choices[0].message.content
        return found == model.chat(QUESTION, **options).text

    with ThreadPoolExecutor(40) as pool:
        assert all(pool.map(answer, range(40)))


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
def test_embeddings_and_models(oai, model, encoding):
    found = oai.embeddings.create(model="any", input=["One", "Three"], **encoding)
    np.testing.assert_array_equal([x.embedding for x in found.data], model.embed(["One", "Three"]))
    assert found.usage.prompt_tokens == 8
    (listed,) = oai.models.list()
    assert (listed.id, listed.architecture["input_modalities"]) == ("tiny", ["text"])


@both_ways
def test_a_message(claude, model, streamed):
    expected = model.chat(
        [{"role": "system", "content": "A\n\nB"}, *QUESTION], max_tokens=20, **SEEDED
    )
    system = [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]
    options = {"system": system, "max_tokens": 20, "extra_body": SEEDED}
    whole = message(claude, streamed, **options)
    assert ([x.text for x in whole.content], whole.stop_reason) == ([expected.text], "max_tokens")
    counted = claude.messages.count_tokens(model="any", system=system, messages=QUESTION)
    assert counted.input_tokens == whole.usage.input_tokens == len(expected.prompt)
    assert whole.usage.output_tokens == 20
    cut = message(claude, streamed, stop_sequences=["?", stop := expected.text[9:13]], **options)
    assert (cut.content[0].text, cut.stop_reason) == (expected.text[:9], "stop_sequence")
    assert cut.stop_sequence == stop


@both_ways
def test_thinking_and_a_tool_use_that_is_passed_back(claude, server, streamed):
    tools = [{"name": "ring", "input_schema": NUMBER}]
    thinking = {"type": "enabled", "budget_tokens": 5}
    options = {"tools": tools, "thinking": thinking, "extra_body": SEEDED}
    answer = message(claude, streamed, tool_choice={"type": "tool", "name": "ring"}, **options)
    thought, use = answer.content
    assert (len(thought.thinking), use.name, answer.stop_reason) == (5, "ring", "tool_use")
    jsonschema.validate(use.input, NUMBER)

    def tokens(text):
        result = {"type": "tool_result", "tool_use_id": use.id, "content": text}
        turns = [
            {"role": "assistant", "content": answer.content},
            {"role": "user", "content": [result]},
        ]
        return claude.messages.count_tokens(model="any", messages=QUESTION + turns, tools=tools)

    assert tokens("Busy now.").input_tokens - tokens("Busy.").input_tokens == 4


@both_ways
def test_each_client_gets_its_own_form_of_error(oai, claude, streamed):
    long = [{"role": "user", "content": "a" * 3000}]
    with pytest.raises(openai.BadRequestError, match="3012 tokens > 2048 maximum") as error:
        chat(oai, streamed, long)
    assert (error.value.type, error.value.code) == (
        "exceed_context_size_error",
        "context_length_exceeded",
    )
    with pytest.raises(anthropic.BadRequestError, match="3012 tokens > 2048 maximum") as error:
        message(claude, streamed, long)
    assert error.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(openai.AuthenticationError):
        chat(oai.with_options(api_key="wrong"), streamed)
    with pytest.raises(anthropic.AuthenticationError):
        message(claude.with_options(api_key="wrong"), streamed)
