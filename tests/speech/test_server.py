"""/v1/audio/speech, with OpenAI's own client."""

import base64
import contextlib
import io
import json
import shutil

import anyio
import numpy as np
import openai
import pytest
import soundfile

from ferrule.server.refusals import Refusal
from ferrule.server.speech import _ahead
from tests.models.tiny import write_llama
from tests.server.router.test_process import routing
from tests.server.servers import KEY, QUESTION, Server, serving

FLAGS = "--kv-type", "f32", "--deterministic"
ASKED = {"model": "pocket", "input": "Hello there.", "voice": "anna", "extra_body": {"seed": 1}}
LONG = {"input": "Hello there. " * 315, "response_format": "pcm"}


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture(scope="module")
def server(files, wav):
    with serving(files[0], "--voice", wav, *FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def speech(server):
    with client_of(server) as client:
        yield client.audio.speech


@pytest.fixture(scope="module")
def expected(model, wav):
    samples = model.speak(ASKED["input"], voice=wav, seed=1).samples
    return np.rint(samples * 32767).astype("<i2")


def samples_of(data):
    samples, rate = soundfile.read(io.BytesIO(data), dtype="int16")
    assert rate == 24_000
    return samples


def test_each_format(speech, expected):
    assert speech.create(**ASKED, response_format="pcm").content == expected.tobytes()
    for kind in ("wav", "flac"):
        answer = speech.create(**ASKED, response_format=kind)
        assert answer.response.headers["content-type"] == f"audio/{kind}"
        assert np.array_equal(samples_of(answer.content), expected)
    for chosen, encoding in ({}, "MPEG_LAYER_III"), ({"response_format": "opus"}, "OPUS"):
        info = soundfile.info(io.BytesIO(speech.create(**ASKED, **chosen).content))
        assert (info.subtype, info.frames) == (encoding, len(expected))


def test_streams(speech, expected):
    create = speech.with_streaming_response.create
    with create(**ASKED, response_format="wav", stream_format="audio") as answer:
        assert "content-length" not in answer.headers
        assert np.array_equal(samples_of(b"".join(answer.iter_bytes())), expected)
    with create(**ASKED, response_format="pcm", stream_format="sse") as answer:
        *deltas, done = [json.loads(x.removeprefix("data: ")) for x in answer.iter_lines() if x]
    assert done["type"] == "speech.audio.done" and len(deltas) == len(expected) / 1920
    assert b"".join(base64.b64decode(delta["audio"]) for delta in deltas) == expected.tobytes()


def test_a_voice_is_a_name_and_never_a_path(server, speech, wav):
    def said(voice):
        return speech.create(**ASKED | {"voice": voice}, response_format="pcm").content

    (entry,) = server.call("/v1/models")[1]["data"]
    assert entry["architecture"] == {"input_modalities": ["text"], "output_modalities": ["audio"]}
    assert entry["meta"]["voices"] == ["anna", "alba", "marius"]
    assert said("default") == said({"id": "anna"}) != said("alba")
    for voice in (str(wav), "alloy"):
        with pytest.raises(openai.BadRequestError, match="voices are: anna, alba, marius"):
            said(voice)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("audio/speech", {"input": " "}, "nothing to say"),
        ("audio/speech", {"input": "a" * 4097}, "at most 4096"),
        ("audio/speech", {"input": "a", "speed": 2}, "one speed"),
        ("audio/speech", {"input": "a", "response_format": "aac"}, "'wav' or 'pcm'"),
        ("audio/speech", {"input": "a", "temperature": -1}, "temperature must be"),
        ("chat/completions", {"messages": QUESTION}, "is a speech model"),
        ("embeddings", {"input": "a"}, "is a speech model"),
    ],
)
def test_refusals(server, path, body, message):
    status, answer = server.call(f"/v1/{path}", body)
    assert status == 400 and message in answer["error"]["message"]


def assert_leaving_ends_it(server, worker, fields):
    """The long text has 42 lines or more, of at least 9 frames each."""
    before = worker.metric("speech_seconds_total")
    with contextlib.closing(server.send("/v1/audio/speech", LONG | fields)) as connection:
        worker.wait_for("requests_processing", 1)
        if "response_format" not in fields:
            with connection.getresponse() as response:
                assert len(response.read(3840)) == 3840
    worker.wait_for("requests_processing", 0)
    assert worker.metric("speech_seconds_total") - before < 42 * 9 * 0.08


@pytest.mark.parametrize("fields", [{}, {"response_format": "mp3"}])
def test_it_ends_when_the_client_leaves(server, fields):
    assert_leaving_ends_it(server, server, fields)


def test_a_part_is_made_without_waiting_for_its_reader():
    async def parts():
        yield b"one"
        yield b"two"
        finished.append(True)
        raise Refusal(500, "broken")

    async def read():
        async with _ahead(parts()) as data:
            assert await anext(data) == b"one"
            await anyio.wait_all_tasks_blocked()
            assert finished and await anext(data) == b"two"
            await anext(data)

    finished = []
    with pytest.raises(Refusal, match="broken"):
        anyio.run(read)


class Routed(Server):
    def call(self, path):
        return super().call(f"{path}?model=pocket")


@pytest.mark.slow
def test_through_the_router(files, wav, expected, tmp_path):
    for file in (*files, wav):
        shutil.copy(file, tmp_path)
    write_llama(tmp_path / "llama.gguf")
    (preset := tmp_path / "presets.ini").write_text("[pocket]\nvoice = anna.wav\n")
    with (
        routing(tmp_path, "--models-preset", preset, *FLAGS) as router,
        client_of(router) as client,
    ):
        kinds = {entry.id: entry.architecture for entry in client.models.list()}
        assert kinds.keys() == {"llama", "pocket"}
        assert kinds["pocket"] == {"input_modalities": ["text"], "output_modalities": ["audio"]}
        speech = client.audio.speech
        assert speech.create(**ASKED, response_format="pcm").content == expected.tobytes()
        whole = speech.create(**ASKED, response_format="wav").content
        assert np.array_equal(samples_of(whole), expected)
        assert_leaving_ends_it(router, Routed(router.process, router.port), {"model": "pocket"})
        with pytest.raises(openai.BadRequestError, match="llama is a text model"):
            speech.create(**ASKED | {"model": "llama"})
