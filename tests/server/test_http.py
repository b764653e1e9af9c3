"""llama-server's own routes, bad requests, limits, clients that leave, and stopping."""

import contextlib
import json
import socket
import subprocess
import sys
import time

import pytest

from ferrule.server import routes
from tests.models.tiny import write_llama
from tests.server.servers import KEY, LETTERS, QUESTION, Server, serving

CHAT = "/v1/chat/completions"
LONG_PROMPT = {"prompt": [1] * 200_000, "n_predict": 1}
ENDLESS = {"prompt": "a", "logit_bias": LETTERS}


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    """A model whose longest prompts and replies take many minutes."""
    path = write_llama(tmp_path_factory.mktemp("slow") / "m.gguf", layers=4, width=256)
    flags = "-c", 200_001, "-ub", 64, "--max-requests", 2, "--temperature", 0, "--max-tokens", 3
    with serving(path, *flags) as server:
        yield server


def events(text):
    return [json.loads(part.removeprefix("data: ")) for part in text.split("\n\n") if part]


def test_llama_servers_own_routes(server, model):
    expected = model.generate("Hi", max_tokens=6, seed=3, logit_bias=LETTERS)
    body = {"prompt": "Hi", "n_predict": 6, "seed": 3, "logit_bias": [*LETTERS.items(), [0, False]]}
    before = server.metric("tokens_predicted_total")
    _, whole = server.call("/completion", body | {"return_tokens": True})
    assert (whole["content"], whole["tokens"]) == (expected.text, expected.tokens)
    assert (whole["stop_type"], whole["timings"]["prompt_n"]) == ("limit", 2)
    assert server.metric("tokens_predicted_total") == before + 6
    stream = events(
        server.call("/completion", body | {"stream": True, "stop": expected.text[3:]})[1]
    )
    assert "".join(event["content"] for event in stream) == expected.text[:3]
    assert (stream[-1]["stop_type"], stream[-1]["stopping_word"]) == ("word", expected.text[3:])
    ids = model.tokenize("é\0<s>")
    assert server.call("/tokenize", {"content": "é\0<s>"}) == (200, {"tokens": ids})
    assert server.call("/detokenize", {"tokens": ids}) == (200, {"content": "é\0<s>"})
    prompt = {"prompt": "<s>user:Hi<|end|><s>bot:"}
    assert server.call("/apply-template", {"messages": QUESTION}) == (200, prompt)
    assert server.call("/completions", body)[1]["content"] == expected.text
    vectors = [{"index": 0, "embedding": model.embed(["Hi"]).tolist()}]
    assert server.call("/embedding", {"content": "Hi"}) == (200, vectors)
    assert server.call("/embeddings", {"input": ["Hi"]}) == (200, vectors)
    assert server.call("/props")[1]["default_generation_settings"]["n_ctx"] == 2048


@pytest.mark.parametrize(
    ("route", "change", "named"),
    [
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"max_tokens": -2}, "max_tokens"),
        (CHAT, {"top_k": 1.5}, "top_k"),
        (CHAT, {"n": 2}, "n:"),
        (CHAT, {"mirostat": 2}, "mirostat"),
        (CHAT, {"stop": [""]}, "stop"),
        (CHAT, {"stop": ["a"] * 65}, "stop: List should have at most 64"),
        (CHAT, {"n_probs": 2}, "n_probs"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"messages": [*QUESTION, {"role": "assistant", "content": "A"}]}, "messages"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "at most 2048"),
        ("/v1/embeddings", {"input": ["a", ""]}, "input.1"),
        ("/v1/responses", {"input": [{"type": "other"}]}, "input.0"),
        (CHAT, {"sse_ping_interval": -2}, "sse_ping_interval"),
        (CHAT, {"sse_ping_interval": 2**31}, "sse_ping_interval"),
        (CHAT, {"logit_bias": {"999": 1}}, "logit_bias"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0]"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "tools"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"json_schema": {"uniqueItems": True}}, "uniqueItems"),
        ("/v1/completions", {"prompt": ["a", "b"]}, "prompt"),
        ("/v1/embeddings", {"input": "a", "dimensions": 3}, "dimensions"),
        ("/detokenize", {"tokens": [-1]}, "-1"),
        ("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        ("/v1/messages", {"messages": [{"role": "assistant", "content": "A"}]}, "messages"),
        (
            "/responses",
            {"input": [{"type": "item_reference"}]},
            "not take the type 'item_reference'",
        ),
    ],
)
def test_a_bad_field_is_named_before_any_stream(server, route, change, named):
    status, answer = server.call(route, {"messages": QUESTION, "stream": True} | change)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")
    assert named in answer["error"]["message"]


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"", 400),
        (b"[]", 400),
        (b'{"content": "\xff"}', 400),
        (b'{"content": "\\ud800"}', 200),
        (b'\xef\xbb\xbf{\r\n"content": "a"\r\n}', 200),
        (b'{"content": "a", "x": ' + b"[" * 199 + b"]" * 199 + b"}", 200),
        (b'{"content": "a", "x": ' + b"[" * 100_000, 413),
    ],
    ids=range(7),
)
def test_bodies(server, data, status):
    assert server.call("/tokenize", data)[0] == status


def test_a_body_past_the_limit_is_refused_whether_or_not_its_length_is_given(server):
    assert server.call("/tokenize", b"", {"x-api-key": KEY, "content-length": 17 << 20})[0] == 413
    assert server.call("/tokenize", iter([b" " * (16 << 20), b" "]))[0] == 413


def test_no_long_list_gets_an_error_for_each_item():
    def unguarded(schema):
        if isinstance(schema, list):
            return any(map(unguarded, schema))
        if not isinstance(schema, dict):
            return False
        items = schema.get("items_schema") or schema.get("values_schema")
        checks = schema.get("type") in ("list", "dict") and items and items["type"] != "any"
        return (checks and not schema.get("fail_fast")) or unguarded([*schema.values()])

    kinds = [routes.Body]
    for kind in kinds:
        kinds += kind.__subclasses__()
    assert routes.ResponsesBody in kinds
    assert [kind for kind in kinds if unguarded(kind.__pydantic_core_schema__)] == []


def test_every_post_has_its_body_listed():
    posts = {route.path for route in routes.router.routes if "POST" in route.methods}
    assert posts - {"/v1/audio/speech"} == routes.BODIES.keys()


def test_the_key_guards_all_but_health(server):
    assert server.call("/health", None, {}) == (200, {"status": "ok"})
    for path, body in ("/metrics", None), ("/props", None), ("/nowhere", None), (CHAT, {}):
        for headers in {}, {"x-api-key": "é"}, {"authorization": f"Basic {KEY}"}:
            assert server.call(path, body, headers)[0] == 401
    assert server.call("/props", None, {"authorization": f"bearer {KEY}"})[0] == 200
    assert [server.call(path)[0] for path in ("/nowhere", CHAT)] == [404, 405]


def test_with_no_key_other_sites_pages_are_kept_out(path):
    with serving(path, key=None) as server:
        own = f"localhost:{server.port}"
        for headers, status in [
            ({}, 200),
            ({"host": own, "origin": f"http://{own}"}, 200),
            ({"host": f"[::1]:{server.port}"}, 200),
            ({"origin": "http://other.example"}, 403),
            ({"origin": "null"}, 403),
            ({"host": "other.example", "origin": "http://other.example"}, 403),
            ({"host": "localhost.other.example"}, 403),
        ]:
            assert server.call("/tokenize", {"content": "a"}, headers)[0] == status


def test_a_failure_in_mid_stream_is_an_event(server):
    body = {"prompt": "a", "grammar": 'root ::= "ba"', "logit_bias": [[64, False]]}
    first, last = events(server.call("/completion", body | {"stream": True})[1])
    assert (first["content"], last["error"]["code"]) == ("b", 400)
    assert server.call("/completion", body)[0] == 400


def test_a_requests_value_beats_the_servers_default(slow):
    def tokens(**options):
        return slow.call("/completion", ENDLESS | options)[1]["content"]

    assert [len(tokens(n_predict=count)) for count in (None, -1, 0, 5)] == [3, 3, 0, 5]
    assert len({tokens(seed=seed) for seed in range(4)}) == 1
    assert len({tokens(seed=seed, temperature=2) for seed in range(4)}) > 1


def test_a_long_prompt_is_pinged(slow):
    body = LONG_PROMPT | {"stream": True, "sse_ping_interval": 1}
    with contextlib.closing(slow.send("/completion", body)) as connection:
        assert connection.getresponse().read(6) == b":\n\n:\n\n"
    slow.wait_for("requests_processing", 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_clients_that_leave(slow, stream):
    bodies = LONG_PROMPT, ENDLESS | {"n_predict": 199_000}
    connections = [slow.send("/completion", body | {"stream": stream}) for body in bodies]
    slow.wait_for("requests_processing", 2)
    assert slow.call("/completion", ENDLESS)[0] == 429
    assert slow.call("/health")[0] == 200
    for connection in connections:
        connection.close()
    slow.wait_for("requests_processing", 0)
    slow.wait_for("requests_deferred", 0)
    assert slow.call("/completion", ENDLESS)[0] == 200


def test_embeddings_end_when_their_client_leaves(slow):
    with contextlib.closing(slow.send("/v1/embeddings", {"input": LONG_PROMPT["prompt"]})):
        while not slow.metric("cache_held_bytes") > slow.metric("cache_kept_bytes"):
            time.sleep(0.02)
    for _ in range(500):  # Its pages go back with the next step.
        slow.call("/completion", ENDLESS)
        if slow.metric("cache_held_bytes") == slow.metric("cache_kept_bytes"):
            return
    pytest.fail("It went on.")


def test_sigterm_is_not_lost_at_the_start(path):
    with serving(path):
        pass  # Leaving asserts that it stops, and cleanly.


def test_sigterm_lets_a_stream_finish(path):
    with serving(path) as server:
        body = ENDLESS | {"n_predict": 4000, "stream": True}
        with contextlib.closing(server.send("/completion", body)) as connection:
            response = connection.getresponse()
            server.process.terminate()
            assert events(response.read().decode())[-1]["tokens_predicted"] == 4000
        assert server.process.wait(60) == 0


def test_what_outlasts_the_drain_gets_an_error(tmp_path):
    path = write_llama(tmp_path / "m.gguf", layers=4, width=256)
    code = "from ferrule import cli; from ferrule.server import app; app.DRAIN_SECONDS = 0.1"
    command = [sys.executable, "-c", f"{code}; cli.main()", "serve", path, "--backend", "cpu"]
    command += ["-c", "200001", "-ub", "64", "-t", "1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = Server.started(process)
            whole, stream = (
                server.send("/completion", LONG_PROMPT | {"stream": x}) for x in (False, True)
            )
            server.wait_for("requests_processing", 2)
            process.terminate()
            with contextlib.closing(whole), contextlib.closing(stream):
                assert json.load(whole.getresponse())["error"]["code"] == 503
                assert events(stream.getresponse().read().decode())[-1]["error"]["code"] == 503
            assert "Traceback" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()


def test_a_port_that_is_taken_costs_no_load():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [sys.executable, "-m", "ferrule", "serve", "absent.gguf", "--backend", "cpu"]
        port = str(taken.getsockname()[1])
        done = subprocess.run([*command, "--port", port], capture_output=True, text=True)
    assert done.returncode == 1 and f"port {port}: Address already in use" in done.stderr
