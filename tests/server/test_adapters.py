"""Adapters over HTTP, against the library's answers."""

import json

import pytest

from ferrule import runtime
from tests.models.adapters import random_pairs, write_lora
from tests.models.tiny import random_ids
from tests.server.servers import LETTERS, QUESTION, serving

IDS = random_ids(70)
GREEDY = {"max_tokens": 12, "temperature": 0, "logit_bias": LETTERS}
SECOND = [{"id": 1, "scale": 2}]


@pytest.fixture(scope="module")
def loras(path, tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("adapters"), ["attn_v", "ffn_down"]
    return [write_lora(folder / f"{n}.gguf", random_pairs(path, names, seed=n)) for n in (0, 1)]


@pytest.fixture(scope="module")
def adapted(path, loras):
    flags = "--lora", loras[0], "--lora-scaled", f"{loras[1]}:0.5", "--deterministic"
    with serving(path, *flags, "--slot-save-path", loras[0].parent) as server:
        yield server


@pytest.fixture(scope="module")
def library(path, loras):
    with runtime.load(path, "cpu", lora={loras[0]: 1, loras[1]: 0.5}, deterministic=True) as model:
        yield model


def post(server, path, body):
    return server.call(path, json.dumps(body).encode())


@pytest.mark.parametrize(
    "route",
    ["/completion", "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"],
)
def test_every_route_takes_scales(adapted, library, route):
    body, texts = {"messages": QUESTION, "input": "Hi", **GREEDY}, set()
    if raw := route in ("/completion", "/v1/completions"):
        body["prompt"] = IDS
    for given, lora in ([], None), (SECOND, {1: 2}), ([{"id": 0, "scale": 0}], {}):
        if raw:
            text = library.generate(IDS, lora=lora, **GREEDY).text
        else:
            text = library.chat(QUESTION, lora=lora, **GREEDY).text
        assert f'"{text}"' in json.dumps(adapted.call(route, body | {"lora": given})[1])
        texts.add(text)
    assert len(texts) == 3
    status, refusal = adapted.call(route, body | {"lora": [{"id": 2, "scale": 1}]})
    assert status == 400
    assert "ids are 0 to 1" in refusal["error"]["message"]


def test_the_servers_scales_can_be_read_and_set(adapted, library, loras):
    usual = adapted.call("/lora-adapters")[1]
    listed = [(0, str(loras[0]), 1), (1, str(loras[1]), 0.5)]
    assert [(x["id"], x["path"], x["scale"]) for x in usual] == listed
    for bad in {}, [{"id": 5}], [{"scale": 1}], [{"id": 0, "scale": 1e9}]:
        assert post(adapted, "/lora-adapters", bad)[0] == 400
    assert post(adapted, "/lora-adapters", SECOND) == (200, {"success": True})
    try:
        assert [x["scale"] for x in adapted.call("/lora-adapters")[1]] == [0, 2]
        answer = adapted.call("/completion", {"prompt": IDS, **GREEDY})[1]
        assert answer["content"] == library.generate(IDS, lora={1: 2}, **GREEDY).text
        (vector,) = adapted.call("/v1/embeddings", {"input": IDS})[1]["data"]
        assert vector["embedding"] == library.embed([IDS], lora={1: 2})[0].tolist()
    finally:
        post(adapted, "/lora-adapters", usual)


def test_a_slot_keeps_its_requests_adapters(adapted):
    body, file = {"prompt": IDS[::-1], "lora": SECOND, **GREEDY}, {"filename": "slot"}

    def cached():
        return adapted.call("/completion", body)[1]["timings"]["cache_n"]

    assert cached() == 0
    assert adapted.call("/slots/0?action=save", file)[0] == 200
    adapted.call("/slots/0?action=erase", {})
    assert cached() == 0
    adapted.call("/slots/0?action=erase", {})
    status, refusal = adapted.call("/slots/0?action=restore", file)
    assert status == 400
    assert "saved with 1.gguf" in refusal["error"]["message"]
    assert adapted.call("/slots/0?action=restore", file | {"lora": SECOND})[0] == 200
    assert cached() == 64
