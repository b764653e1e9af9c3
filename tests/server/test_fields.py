"""The fields of llama-server's routes are public, so they are those that the manual lists."""

import re
from pathlib import Path

from tests.release.samples import ADAPTER, MODEL
from tests.server.servers import QUESTION, serving

PAGE = Path(__file__).parents[2] / "docs/server.md"


def keys(value):
    if isinstance(value, dict):
        return {*value} | keys([x for name, x in value.items() if name != "timings"])
    return set().union(*map(keys, value)) if isinstance(value, list) else set()


def test_the_fields_of_responses_are_those_listed(tmp_path):
    section = PAGE.read_text(encoding="utf-8").split("## Responses")[1].split("\n## ")[0]
    rows = re.findall(r"(?m)^\| `(\S+)` \|(.*)", section)
    with serving(MODEL, "--lora", ADAPTER, "--slot-save-path", tmp_path) as server:

        def answer(path, body=None):
            status, found = server.call(path, body)
            assert status == 200, found
            return found

        completion = answer("/completion", {"prompt": "a" * 40, "n_predict": 1})
        actions = "save", "restore", "erase"
        found = {
            "/completion": completion,
            "timings": completion["timings"],
            "/slots/ID": [answer(f"/slots/0?action={x}", {"filename": "a"}) for x in actions],
            "/embedding": answer("/embedding", {"content": "a"}),
            "/tokenize": answer("/tokenize", {"content": "a"}),
            "/detokenize": answer("/detokenize", {"tokens": [1]}),
            "/apply-template": answer("/apply-template", {"messages": QUESTION}),
            "/lora-adapters": [answer("/lora-adapters", body) for body in (None, b"[]")],
            **{path: answer(path) for path in ("/health", "/models", "/props", "/slots")},
        }
    listed = {name: {*re.findall(r"`(\w+)`", cell)} for name, cell in rows}
    assert {name: keys(value) for name, value in found.items()} == listed
