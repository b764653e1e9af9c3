"""The server's flags, and that a request's own values beat them."""

import contextlib
import json
import math
import socket

import pytest
from typer.testing import CliRunner

from ferrule.cli import serve_flags
from ferrule.cli.app import app as command_line
from ferrule.server import app
from ferrule.server.bodies import Sampling
from ferrule.server.gate import Access
from ferrule.server.service import Service, Settings
from tests.server.servers import KEY, LETTERS, QUESTION, THINKS, Server, serving

CHAT = "/v1/chat/completions"
SITE = "http://localhost:3000"
AUTOMATIC = "-np", -1, "-t", -1, "--top-k", -1, "--repeat-last-n", -1, "-s", -1, "-ngl", "auto"
AUTOMATIC += "-cb", "-tb", 2, "-ot", "ffn=CPU", "--cache-ram", 8, "--no-mmproj"
FIELDS = {
    # A field: its option, the server's default, the least that a request can say, and as what.
    "max_tokens": ("max_tokens", 7, 0, 0),
    "stop": ("stop", ["a"], [], []),
    "seed": ("seed", 7, 0, 0),
    "temperature": ("temperature", 0.5, 0, 0),
    "top_k": ("top_k", 7, 0, 0),
    "top_p": ("top_p", 0.5, 1, 1),
    "min_p": ("min_p", 0.5, 0, 0),
    "repeat_penalty": ("repeat_penalty", 2.0, 1, 1),
    "presence_penalty": ("presence_penalty", 0.5, 0, 0),
    "frequency_penalty": ("frequency_penalty", 0.5, 0, 0),
    "repeat_last_n": ("repeat_last_n", 7, 0, 0),
    "ignore_eos": ("ignore_eos", True, False, False),
    "logit_bias": ("logit_bias", {1: -math.inf}, {}, {}),
    "grammar": ("grammar", 'root ::= "a"', "", None),
    "json_schema": ("json_schema", {"type": "null"}, {}, {}),
    "reasoning_budget_tokens": ("reasoning_budget", 7, 0, 0),
    "reasoning_budget_message": ("reasoning_budget_message", "Enough.", "", ""),
}


def test_every_option_is_in_the_table():
    """But for `lora`, whose default is a flag of the load, and which test_adapters.py covers."""
    options = {*Sampling(logit_bias={}).options()} - {"lora"}
    assert {option for option, *_ in FIELDS.values()} == options


@pytest.mark.parametrize("field", FIELDS)
def test_a_requests_value_reaches_the_engine(model, field):
    option, default, given, expected = FIELDS[field]
    settings = Settings("a", {option: default}, 30, "auto", "auto", None, None, None, frozenset())
    service = Service(model, settings)

    def value(body):
        options = Sampling.model_validate_json(json.dumps(body)).options()
        return getattr(service.request("Hi", options)._options, option)

    assert value({field: given}) == expected
    assert (
        value({})
        == value({field: None})
        == getattr(service.intake.options({option: default}), option)
    )


@pytest.fixture(scope="module")
def configured(path, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "t.jinja"
    template.write_text("{{ messages[-1].content }}?" + THINKS, "utf-8-sig")
    flags = "--chat-template-file", template, "--cors-origins", f"{SITE}/", "-a", "small"
    flags += "--reasoning", "on", "--reasoning-format", "none", "--reasoning-budget", 2
    flags += "-c", 0, "-ngl", -1, "-ctk", "q8_0", "-ctv", "q8_0", "-b", 2048, "-fa", "on", "--jinja"
    with serving(path, *flags, "--temp", 0, "-n", -1, *AUTOMATIC, key=None) as server:
        yield server


def test_a_template_file_and_the_reasoning_switch(configured):
    def prompt(**change):
        return configured.call("/apply-template", {"messages": QUESTION} | change)[1]["prompt"]

    assert prompt() == "Hi?<think>"
    assert prompt(reasoning_effort="none") == "Hi?"
    assert prompt(chat_template_kwargs={"enable_thinking": False}) == "Hi?"
    parts = [{"type": "text", "text": "Hi"}]
    assert prompt(messages=[{"role": "user", "content": parts}]) == "Hi?<think>"
    properties = configured.call("/props")[1]
    assert properties["default_generation_settings"]["n_ctx"] == 4096
    assert (properties["model_alias"], properties["chat_template"][:2]) == ("small", "{{")


@pytest.mark.parametrize("stream", [False, True])
def test_where_reasoning_goes(configured, stream):
    def texts(format):
        body = {"messages": QUESTION, "logit_bias": LETTERS, "max_tokens": 14, "stream": stream}
        _, found = configured.call(CHAT, body | {"reasoning_format": format})
        chunks = [json.loads(x[6:]) for x in found.split("\n\n")[:-2]] if stream else [found]
        parts = [chunk["choices"][0]["delta" if stream else "message"] for chunk in chunks]
        return ["".join(x.get(key, "") for x in parts) for key in ("reasoning_content", "content")]

    thought, text = texts("deepseek")
    assert len(thought) == 2 and text.isalpha()
    assert texts(None) == ["", f"<think>{thought}</think>{text}"]
    assert texts("deepseek-legacy") == [thought, f"<think>{thought}</think>{text}"]


def test_a_site_that_is_welcome(configured):
    def allowed(origin, path="/props"):
        with contextlib.closing(configured.send(path, None, {"origin": origin})) as connection:
            response = connection.getresponse()
            return response.status, response.headers["access-control-allow-origin"]

    assert allowed(SITE) == (200, SITE)
    assert allowed("http://localhost:3001") == (403, None)
    assert allowed(SITE, "/tools")[0] == 403


def test_words_for_every_layer():
    habits = dict.fromkeys(serve_flags.HABITS) | {"cpu_moe": True, "cache_ram": 2}
    load = dict.fromkeys(serve_flags.LOAD) | {"gpu_layers": "all"}
    serve_flags.translate(habits, load, {})
    assert load["gpu_layers"] == load["n_cpu_moe"] > 10_000 and load["prefix_cache"] == 2 << 20


def test_keys_as_llama_server_takes_them(path, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", "a,b")
    with serving(path, "--chat-template-kwargs", '{"enable_thinking": true}', key=None) as server:
        answers = [
            server.call("/apply-template", {"messages": QUESTION}, {"x-api-key": key})
            for key in ("a", "b", "")
        ]
    assert [status for status, _ in answers] == [200, 200, 401]
    assert answers[0][1]["prompt"].endswith("<think>")


def test_it_is_unavailable_while_it_loads():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(None, listener.getsockname()[1])
        with app.loading(Access(True, (KEY,), (), 1), listener):
            for path, body in ("/health", None), (CHAT, {}):
                status, found = server.call(path, body)
                assert (status, found["error"]["type"]) == (503, "unavailable_error")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["-m", "other.gguf"], "has MODEL 'absent.gguf' and -m 'other.gguf'"),
        (["-ctk", "f16", "-ctv", "q8_0"], "-ctk and -ctv"),
        (["-ngl", "some"], "-ngl"),
        (["--chat-template-kwargs", "[]"], "--chat-template-kwargs"),
        (["--temp", "-1"], "temperature"),
        (["--api-key", ""], "API key is empty"),
        (["--cors-origins", "localhost"], "--cors-origins"),
        (["--ui-config", "{"], "--ui-config"),
    ],
)
def test_a_bad_flag_costs_no_load(flags, named):
    command = ["serve", "absent.gguf", "--backend", "cpu", "--port", "0", *flags]
    assert named in str(CliRunner().invoke(command_line, command).exception)
