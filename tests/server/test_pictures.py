"""Pictures in every API, through the official clients, held to transformers and the library."""

import base64
import json

import anthropic
import numpy as np
import openai
import pytest

from ferrule import runtime
from tests.media.files import claiming, data_url, noise, saved
from tests.models.vision_oracles import seen, user
from tests.server.page.mocks import listening
from tests.server.servers import KEY, LETTERS, serving
from tests.server.sites import Site

CHAT = "/v1/chat/completions"
CAT, DOG = noise(20, 30), noise(20, 30, seed=1)
WORDS = "\0\x01\x1b\x7f\r?"
GREEDY = {"temperature": 0, "max_tokens": 12, "logit_bias": LETTERS, "frequency_penalty": 9}
"""The answer is a ranking of letters, which any change to the prompt upsets."""
CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}


def url_of(part):
    return data_url(saved(part["image"]))


def for_chat(part):
    picture = part["type"] == "image"
    return {"type": "image_url", "image_url": {"url": url_of(part)}} if picture else part


def for_responses(part):
    if part["type"] == "image":
        return {"type": "input_image", "image_url": url_of(part), "detail": "auto"}
    return part | {"type": "input_text"}


def for_messages(part):
    if part["type"] == "text":
        return part
    data = base64.b64encode(saved(part["image"])).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def worded(messages, dialect):
    return [x | {"content": [*map(dialect, x["content"])]} for x in messages]


def showing(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": parts}], **GREEDY}


def refusal(server, body, route=CHAT):
    status, found = server.call(route, body)
    assert status == 400, found
    return found["error"]["message"]


@pytest.fixture(scope="module")
def site():
    with listening(Site()) as site:
        yield site


@pytest.fixture(scope="module")
def slots(tmp_path_factory):
    return tmp_path_factory.mktemp("slots")


@pytest.fixture(scope="module")
def seer(site, slots):
    flags = "--image-hosts", site.url.removeprefix("http://"), "--slot-save-path", slots
    with serving(seen("smolvlm").source, "--deterministic", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def library():
    """The text and the length of the prompt."""
    with runtime.load(seen("smolvlm").source, "cpu", threads=1, deterministic=True) as model:

        def answer(*messages):
            result = model.chat(messages, **GREEDY)
            return result.text, result.stats.prompt_tokens

        assert answer(user(CAT, WORDS, DOG)) != answer(user(DOG, WORDS, CAT))
        yield answer


@pytest.fixture(scope="module")
def oai(seer):
    with openai.OpenAI(base_url=f"{seer.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def claude(seer):
    with anthropic.Anthropic(base_url=seer.url, api_key=KEY, max_retries=0) as client:
        yield client


def test_the_prompt_and_the_next_token_are_those_of_transformers(seer, oai, claude):
    case = seen("smolvlm")
    messages = worded(case.messages, for_chat)
    found = oai.chat.completions.create(
        model="", messages=messages, max_tokens=1, logprobs=True, top_logprobs=20
    )
    expected = np.sort(case.logits[-1] - np.logaddexp.reduce(case.logits[-1]))[::-1][:20]
    top = found.choices[0].logprobs.content[0].top_logprobs
    np.testing.assert_allclose([x.logprob for x in top], expected, atol=5e-3)
    counted = claude.messages.count_tokens(model="", messages=worded(case.messages, for_messages))
    assert found.usage.prompt_tokens == counted.input_tokens == len(case.ids)
    prompt = seer.call("/apply-template", {"messages": messages})[1]["prompt"]
    assert "And\0" in prompt
    assert seer.call("/tokenize", {"content": prompt})[1]["tokens"] == case.ids


@pytest.mark.parametrize("returned", [False, True])
def test_each_api_answers_as_the_library_whole_and_streamed(oai, claude, library, returned):
    """`returned` puts the pictures in a tool's result."""
    parts = user(CAT, WORDS, DOG)["content"]
    chat, responses, blocks = ([*map(f, parts)] for f in (for_chat, for_responses, for_messages))
    plain, messages, items, turns = (
        [{"role": "user", "content": x}] for x in (parts, chat, responses, blocks)
    )
    if returned:
        first = {"role": "user", "content": "Look."}
        plain, messages = (
            [first, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": x}]
            for x in (parts, chat)
        )
        items = [first, {"type": "function_call", "call_id": "a", **CALL["function"]}]
        items.append({"type": "function_call_output", "call_id": "a", "output": responses})
        use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": blocks}
        turns = [first, {"role": "assistant", "content": [use]}]
        turns.append({"role": "user", "content": [result]})
    text, count = library(*plain)

    asked = {"model": "", "extra_body": GREEDY}
    whole = oai.chat.completions.create(messages=messages, **asked)
    assert (whole.choices[0].message.content, whole.usage.prompt_tokens) == (text, count)
    chunks = oai.chat.completions.create(messages=messages, stream=True, **asked)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text

    whole = oai.responses.create(input=items, **asked)
    assert (whole.output_text, whole.usage.input_tokens) == (text, count)
    events = oai.responses.create(input=items, stream=True, **asked)
    assert "".join(x.delta for x in events if x.type == "response.output_text.delta") == text

    whole = claude.messages.create(messages=turns, max_tokens=12, **asked)
    assert whole.content[0].text == text
    assert claude.messages.count_tokens(model="", messages=turns).input_tokens == count
    with claude.messages.stream(messages=turns, max_tokens=12, **asked) as stream:
        assert "".join(stream.text_stream) == text


def test_what_is_advertised_is_what_is_accepted(seer, server):
    for target, modalities in (seer, ["text", "image"]), (server, ["text"]):
        listed = target.call("/v1/models")[1]["data"][0]["architecture"]["input_modalities"]
        sees = target.call("/props")[1]["modalities"]["vision"]
        assert (listed, sees) == (modalities, target is seer)
        for route, field, dialect in [
            (CHAT, "messages", for_chat),
            ("/apply-template", "messages", for_chat),
            ("/v1/responses", "input", for_responses),
            ("/v1/messages", "messages", for_messages),
            ("/v1/messages/count_tokens", "messages", for_messages),
        ]:
            status, found = target.call(route, {field: worded([user(CAT)], dialect), **GREEDY})
            assert (status, "takes only text" in str(found)) == (200 if sees else 400, not sees)


def test_no_string_is_opened_as_a_path(seer, tmp_path):
    for name in "cat.png", "cat":
        (file := tmp_path / name).write_bytes(saved(CAT))
        for path in str(file), file.as_uri():
            source = {"type": "url", "url": path}
            for route, field, part in [
                (CHAT, "messages", {"type": "image_url", "image_url": {"url": path}}),
                (CHAT, "messages", {"type": "image", "image": path}),
                ("/apply-template", "messages", {"type": "image_url", "image_url": path}),
                ("/v1/responses", "input", {"type": "input_image", "image_url": path}),
                ("/v1/messages/count_tokens", "messages", {"type": "image", "source": source}),
            ]:
                body = {field: [{"role": "user", "content": [part]}]}
                assert "Image 1 of the request" in refusal(seer, body, route)


def test_bad_pictures_are_refused_by_name_before_a_stream_starts(seer):
    cat = data_url(saved(CAT))
    for urls, cause in [
        ([cat, data_url(saved(CAT)[:200])], "Image 2 of the request is unreadable"),
        ([""], "Image 1 of the request is unreadable"),
        (["data:image/png;base64,*"], "not valid base64"),
        ([None], "messages[0] has a part"),
        ([data_url(claiming(9000, 9000))], "9000 x 9000 pixels, and the limit is 67,108,864"),
        ([data_url(claiming(8000, 8000))] * 3, "192,000,000 pixels in all"),
        ([cat] * 101, "over 100 images"),
        ([cat] * 30, "tokens > 512 maximum"),
    ]:
        assert cause in refusal(seer, showing(*urls) | {"stream": True})


def test_a_body_with_pictures_may_be_larger(seer):
    padded = saved(CAT) + bytes(13 << 20)
    assert seer.call(CHAT, showing(base64.b64encode(padded).decode()))[0] == 200
    assert seer.call(CHAT, b"", {"x-api-key": KEY, "content-length": (32 << 20) + 1})[0] == 413


def test_a_link_is_fetched_only_from_an_allowed_host(seer, site, library):
    site.files["/cat"] = saved(CAT)
    found = seer.call(CHAT, showing(f"{site.url}/to?/cat"))[1]
    assert found["choices"][0]["message"]["content"] == library(user(CAT))[0]
    assert not any(KEY in json.dumps(dict(headers)) for _, headers in site.asked)
    with listening(Site()) as other:
        assert "--image-hosts" in refusal(seer, showing(f"{other.url}/cat"))
        assert not other.asked


def test_a_slot_with_a_picture_is_a_hit_after_a_restart_and_another_picture_a_miss(seer, slots):
    def answer(server, pixels, kind="PNG"):
        body = showing(data_url(saved(pixels, kind)))
        body["messages"][0]["content"].append({"type": "text", "text": "And more pages. " * 6})
        found = server.call(CHAT, body)[1]
        usage = found["usage"]
        unread = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        return found["choices"][0]["message"]["content"], unread

    picture, other = noise(40, 40, seed=2), noise(40, 40, seed=2)
    other[20, 20, 0] ^= 1
    with serving(seen("smolvlm").source, "--deterministic", "--slot-save-path", slots) as first:
        text, whole = answer(first, picture)
        assert first.call("/slots/0?action=save", {"filename": "seen"})[0] == 200
    assert seer.call("/slots/0?action=restore", {"filename": "seen"})[0] == 200
    assert seer.call("/slots/0?action=save", {"filename": "again"})[0] == 200
    assert answer(seer, other)[1] >= whole - 16
    again, unread = answer(seer, picture, "BMP")
    assert again == text and unread <= 32 < whole - 64
    seer.call("/slots/0?action=erase", b"")
    assert answer(seer, picture)[1] >= whole - 16
