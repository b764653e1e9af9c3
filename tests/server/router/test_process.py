"""A real router, with real children that serve tiny models."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import psutil
import pytest

from ferrule import runtime
from ferrule.server.bodies import MAX_BODY
from tests.models.tiny import write_llama
from tests.server.servers import KEY, LETTERS, QUESTION, Server

SEEDED = {"seed": 1, "logit_bias": LETTERS}
SHORT = {"prompt": "Hi", "max_tokens": 2}
ENDLESS = {"prompt": "Hi", "ignore_eos": True, "logit_bias": LETTERS, "stream": True}
PRESET = """
[*]
c = 512
[a]
c = 60000
stop-timeout = 0.5
"""


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Router(Server):
    def states(self):
        return {model["id"]: model["status"] for model in self.call("/models")[1]["data"]}

    def status(self, name):
        return self.states()[name]["value"]

    def children(self):
        return psutil.Process(self.process.pid).children()

    def complete(self, name):
        return self.call("/completion", {"model": name, **SHORT})[0]

    @contextlib.contextmanager
    def stream(self, name, path="/completion", **fields):
        with contextlib.closing(self.send(path, {"model": name} | ENDLESS | fields)) as connection:
            response = connection.getresponse()
            assert response.status == 200 and response.readline()
            yield response


@contextlib.contextmanager
def routing(folder, *flags):
    command = [sys.executable, "-m", "ferrule", "serve", "--models-dir", folder, "--port", 0]
    command += ["--backend", "cpu", "-t", 1, "--api-key", KEY, *flags]
    # Nothing could pass through a proxy that is named so.
    proxies = dict.fromkeys(["http_proxy", "all_proxy"], "unusable://") | {"no_proxy": ""}
    with subprocess.Popen(
        [*map(str, command)],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | proxies,
        start_new_session=True,
    ) as process:
        try:
            yield Router.started(process)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_llama(folder / "a.gguf", metadata={"llama.context_length": 65536})
    write_llama(folder / "b.gguf", layers=1)
    (folder / "broken.gguf").write_bytes(b"This is no model.")
    (folder / "presets.ini").write_text(PRESET)
    return folder


@pytest.fixture(scope="module")
def router(folder):
    with routing(folder, "--models-preset", folder / "presets.ini", "--models-max", 1) as router:
        yield router
        children = router.children()
        router.process.terminate()
        assert "Traceback" not in router.process.communicate(timeout=60)[1]
        assert router.process.returncode == 0 and all(map(is_gone, children))


@pytest.fixture(scope="module")
def expected(folder):
    def answer(name):
        with runtime.load(folder / f"{name}.gguf", "cpu", threads=1, context=512) as model:
            return model.chat(QUESTION, max_tokens=12, **SEEDED).text

    answers = {name: answer(name) for name in "ab"}
    assert answers["a"] != answers["b"]
    return answers


def test_a_list_of_scales_is_forwarded(router):
    assert router.call("/lora-adapters?model=b", b"[]") == (200, {"success": True})
    assert router.call("/lora-adapters?model=b") == (200, [])
    assert "?model=" in router.call("/lora-adapters", b"[]")[1]["error"]["message"]


@pytest.mark.parametrize("name", "ba")
def test_the_official_clients(router, expected, name):
    ask = {"model": name, "messages": QUESTION, "max_tokens": 12, "extra_body": SEEDED}
    with openai.OpenAI(base_url=f"{router.url}/v1", api_key=KEY, max_retries=0) as client:
        assert [model.id for model in client.models.list()] == ["a", "b", "broken"]
        whole = client.chat.completions.create(**ask)
        assert (whole.model, whole.choices[0].message.content) == (name, expected[name])
        chunks = client.chat.completions.create(**ask, stream=True)
        assert "".join(x.choices[0].delta.content or "" for x in chunks) == expected[name]
        with pytest.raises(openai.NotFoundError, match="no model 'c'"):
            client.chat.completions.create(**ask | {"model": "c"})
    with anthropic.Anthropic(base_url=router.url, api_key=KEY, max_retries=0) as client:
        assert client.messages.create(**ask).content[0].text == expected[name]
        with client.messages.stream(**ask) as stream:
            assert stream.get_final_text() == expected[name]
        with pytest.raises(anthropic.NotFoundError) as refused:
            client.messages.create(**ask | {"model": "c"})
        assert refused.value.body["type"] == "error"
    context = router.call(f"/props?model={name}")[1]["default_generation_settings"]["n_ctx"]
    assert context == {"a": 60000, "b": 512}[name]
    assert [key for key, state in router.states().items() if state["value"] != "unloaded"] == [name]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/completion", SHORT, 400, "Name a model in the body"),
        ("/metrics", None, 400, "?model="),
        ("/completion", {"model": 1}, 400, "model: "),
        ("/completion", b"{", 400, "JSON"),
        ("/completion", b'{"model": "a", "x": ' + b"[" * 999, 413, "nested"),
        ("/completion", {"model": "a", "prompt": "Hi", "top_k": "x"}, 400, "top_k"),
        ("/models/load", {"model": "../a"}, 404, "no model"),
        ("/nowhere", {"model": "broken"}, 404, "no route"),
        ("/props?model=broken&autoload=false", None, 400, "not loaded"),
        ("/props?model=a&autoload=maybe", None, 400, "autoload"),
    ],
    ids=range(10),
)
def test_a_bad_request(router, path, body, status, words):
    found, answer = router.call(path, body)
    assert found == status and words in answer["error"]["message"]


def test_the_limit_on_a_body(router):
    headers = {"x-api-key": KEY, "content-length": str(MAX_BODY + 1)}
    assert router.call("/completion", b"", headers)[0] == 413


def test_a_post_may_name_its_model_in_the_query(router):
    assert router.call("/slots/0?action=erase&model=a", b"")[1]["id_slot"] == 0
    assert router.call("/tokenize?model=a", iter([b'{"content"', b': "ab"}']))[1] == {
        "tokens": [64, 65]
    }


def test_a_child_answers_only_its_router(router):
    assert router.call("/models", None, {})[0] == 401
    assert router.call("/health", None, {}) == (200, {"status": "ok"})
    assert router.call("/props")[1]["role"] == "router"
    assert router.complete("a") == 200
    (child,) = router.children()
    (address,) = {x.laddr for x in child.net_connections() if x.status == psutil.CONN_LISTEN}
    assert address.ip == "127.0.0.1"
    assert Server(None, address.port).call("/props")[0] == 401


@pytest.mark.parametrize("streamed", [False, True])
def test_a_client_that_leaves_frees_its_work(router, streamed):
    def running():
        return "llamacpp:requests_processing 1" in router.call("/metrics?model=a")[1]

    with contextlib.closing(
        router.send("/completion", ENDLESS | {"model": "a", "stream": streamed})
    ):
        until(running)
    until(lambda: not running())


def test_a_crash_ends_a_stream_with_an_error_and_the_next_request_recovers(router):
    with router.stream("a", "/v1/messages", messages=QUESTION, max_tokens=50000) as response:
        router.children()[0].kill()
        name, data = response.read().decode().split("\n\n")[-2].split("\n")
    assert name == "event: error"
    assert "signal 9" in json.loads(data.removeprefix("data: "))["error"]["message"]
    assert router.states()["a"]["failed"]
    assert router.complete("a") == 200
    assert router.states()["a"] == {"value": "loaded"}


def test_unloading_kills_a_child_that_does_not_stop(router):
    assert router.call("/models/load", {"model": "a"}) == (200, {"success": True})
    router.children()[0].suspend()
    assert router.call("/models/unload", {"model": "a"}) == (200, {"success": True})
    assert (router.states()["a"], router.children()) == ({"value": "unloaded"}, [])


def test_a_failed_load_gives_the_childs_message(router):
    status, answer = router.call("/models/load", {"model": "broken"})
    state = router.states()["broken"]
    assert (status, answer["error"]["message"]) == (500, f"broken failed to load: {state['error']}")
    assert state["value"] == "unloaded" and "broken.gguf is not a GGUF file" in state["error"]


def test_a_request_that_leaves_during_its_load_lets_the_next_through(router):
    router.call("/models/unload", {"model": "a"})
    with contextlib.closing(router.send("/completion", {"model": "a", **SHORT})):
        until(lambda: router.status("a") == "loading" and router.children())
        router.children()[0].suspend()
        second = router.send("/completion", {"model": "b", **SHORT})
        assert router.status("b") == "unloaded"
    with contextlib.closing(second):
        assert second.getresponse().status == 200


def test_any_order_of_events_finishes(router):
    chance = random.Random(0)

    def act(kind, name, pause):
        if kind == "crash":
            for child in router.children():
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        elif kind == "cancel":
            with contextlib.closing(router.send("/completion", {"model": name, **ENDLESS})):
                time.sleep(pause)
        else:
            return router.call(kind, {"model": name, **SHORT, "stream": pause < 0.1})

    kinds = ["/completion"] * 20 + ["cancel"] * 10 + ["/models/load", "/models/unload", "crash"] * 3
    chance.shuffle(kinds)
    with ThreadPoolExecutor(8) as threads:
        jobs = [threads.submit(act, x, chance.choice("ab"), chance.random() / 5) for x in kinds]
    for status, answer in filter(None, (job.result() for job in jobs)):
        excuses = "signal 9", "was unloaded", "stopped"
        assert status == 200 or any(x in answer["error"]["message"] for x in excuses)
    assert [*map(router.complete, "ab")] == [200, 200]
    assert len(router.children()) == 1


def test_ctrl_c_lets_requests_finish_and_then_stops_the_children(folder):
    with routing(folder, "-c", 1024, "--no-models-autoload") as router:
        assert router.complete("b") == 400
        assert router.call("/models/load", {"model": "b"})[0] == 200
        (child,) = router.children()
        with router.stream("b", max_tokens=900) as response:
            child.suspend()
            os.killpg(router.process.pid, signal.SIGINT)
            until(lambda: not _listens(router))
            child.resume()
            last = response.read().split(b"data: ")[-1]
        assert json.loads(last)["timings"]["predicted_n"] == 900
        refused, loaded, *rest = router.process.communicate(timeout=60)[1].splitlines()
        assert " POST /completion 400 " in refused and loaded.startswith(
            "b: Serving b (context 1024"
        )
        waited, served = sorted(rest)
        assert waited.startswith("Waiting up to") and "generated=900" in served
        assert is_gone(child)


def _listens(router):
    sockets = psutil.Process(router.process.pid).net_connections()
    return any(socket.status == psutil.CONN_LISTEN for socket in sockets)


def test_a_killed_router_leaves_no_child(folder, tmp_path):
    (preset := tmp_path / "presets.ini").write_text("[b]\nload-on-startup = true")
    with routing(folder, "--models-preset", preset) as router:
        until(lambda: router.status("b") == "loaded")
        (child,) = router.children()
    until(lambda: is_gone(child))
