"""What the server prints, and how Ctrl-C ends it."""

import contextlib
import json
import re
import signal

import anthropic
import pytest

from ferrule.server.log import MAX_UNWRITTEN
from tests.models.tiny import write_llama
from tests.server.servers import KEY, LETTERS, QUESTION, serving

CHAT = "/v1/chat/completions"


def next_line(server):
    line = server.process.stderr.readline()
    return re.sub(r"^\d\d:\d\d:\d\d | seconds=\d+\.\d\d|\n", "", line)


def test_a_line_for_each_request_that_generates_or_fails(path):
    with serving(path, "-c", 2048) as server:
        assert re.fullmatch(r"Serving tiny \(context 2048, on cpu\S*\) at \S+\n", server.greeting)
        assert server.call("/props")[0] == server.call("/tokenize", {"content": "a"})[0] == 200
        tools = [{"type": "web_search"}, {"type": "a\n00:00:00 GET / 200"}]
        body = {"input": "secret " * 9, "max_tokens": 3, "logit_bias": LETTERS, "tools": tools}
        for cached in 0, 64:
            server.call("/v1/responses?key=secret", body | {"stream": bool(cached)})
            assert next_line(server) == (
                f"POST /v1/responses 200 prompt=75 cached={cached} generated=3 "
                "dropped=web_search,a?00:00:00?GET?/?200"
            )
        server.call("/a%0Ab%1B")
        assert next_line(server) == r"GET /a?b? 404 error='There is no route GET /a\nb\x1b.'"
        server.call(CHAT, {}, {"x-api-key": "secret"})
        assert next_line(server) == f"POST {CHAT} 401 error='The API key is missing or wrong.'"
        _, found = server.call(CHAT, {"messages": [{"role": "user", "content": {"a": "secret"}}]})
        line = next_line(server)
        assert "secret" in str(found) and "secret" not in line and "messages[0] needs" in line
        body = {"prompt": "a", "grammar": 'root ::= "ba"', "logit_bias": [[64, False]]}
        server.call("/completion", body | {"stream": True})
        assert re.match(r"POST /completion 200 prompt=1 .* error=", next_line(server))


def test_the_log_can_be_turned_off(path):
    with serving(path, "--log-disable") as server:
        server.call(CHAT, {"messages": QUESTION, "max_tokens": 1})
        server.call("/nowhere")
        server.process.terminate()
        assert server.process.stderr.read() == ""


def test_a_pipe_that_nobody_reads_stalls_neither_requests_nor_the_exit(path):
    with serving(path) as server:
        for _ in range(MAX_UNWRITTEN + 300):
            assert server.call("/" + "a" * 200)[0] == 404
        server.process.terminate()
        assert server.process.wait(30) == 0


@pytest.mark.parametrize("flags", [(), ("--tools", "all")])
def test_ctrl_c_says_what_it_waits_for_and_another_ends_that(tmp_path, flags):
    path = write_llama(tmp_path / "m.gguf", layers=4, width=256)
    with (
        serving(path, "-c", 200_001, "-ub", 64, *flags, status=130) as server,
        anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as claude,
        contextlib.closing(
            server.send("/tokenize", b"{", {"x-api-key": KEY, "content-length": 9})
        ) as unsent,
    ):
        assert "200,001 tokens is beyond the 4,096" in server.greeting
        long = [{"role": "user", "content": "a" * 199_000}]
        stream = claude.messages.create(model="any", messages=long, max_tokens=1, stream=True)
        assert next(stream).type == "message_start"  # It does not wait for the prompt to be read.
        server.process.send_signal(signal.SIGINT)
        assert next_line(server).startswith("Waiting up to 30 seconds for open requests (2).")
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(anthropic.APIStatusError, match="The server has stopped"):
            next(stream)
        assert json.load(unsent.getresponse())["error"]["code"] == 503
        server.process.wait(20)
