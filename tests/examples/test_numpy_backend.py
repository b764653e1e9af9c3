"""The example and a new backend, installed by pip and found by their entry points."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ferrule import ir, plugin
from ferrule.cli.new_backend import new_backend
from ferrule.conformance.case import seeded
from ferrule.conformance.draws import random_weight
from ferrule.ir.tensor import OPS

EXAMPLE = Path(__file__).parents[2] / "examples" / "numpy-backend"
SOURCE = (EXAMPLE / "ferrule_numpy" / "__init__.py").read_text()


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")

    def call(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(folder / "site")}
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    shutil.copytree(EXAMPLE, folder / "example")  # A build leaves files in its source.
    new_backend("my-npu", folder / "new")
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"
    call("-m", "pip", "install", *offline, "--target", "site", "./example", "./new")
    return call


def test_it_is_under_200_lines():
    assert len(SOURCE.splitlines()) < 200


def test_it_uses_only_public_names_and_none_of_the_references():
    nodes = list(ast.walk(ast.parse(SOURCE)))
    imported = {
        f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    ours = {name for name in imported if name.startswith("ferrule")}
    assert ours == {"ferrule.ir", "ferrule.ir.Array", "ferrule.plugin"}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    assert not {node.attr for node in attributes} & {"evaluate", "decompose", "reference"}
    for name, module in (("ir", ir), ("plugin", plugin)):
        used = {node.attr for node in attributes if ast.unparse(node.value) == name}
        assert used and used <= set(module.__all__)


def test_it_accepts_the_primitives_and_nothing_else():
    scope = {}
    exec(SOURCE, scope)
    declines = scope["Device"]().declines
    accepted = {name for name, op in OPS.items() if not declines(ir.Node(op, (), {}, ()))}
    assert accepted == {name for name, op in OPS.items() if op.decompose is None}
    assert "novelty" in declines(ir.Node(ir.add, (), {"novelty": 1}, ()))


def test_it_measures_a_weight_as_it_uploads_it():
    scope = {}
    exec(SOURCE, scope)
    device, weight = scope["Device"](), random_weight(seeded("w"), ir.Q8_0, 3, 64)
    assert device.measure([(weight, True)], []) == (device.upload(weight, True).nbytes, 0)


def test_both_are_listed(python):
    listing = json.loads(python("-m", "ferrule", "devices", "--json"))
    assert {device["id"] for device in listing["devices"]} >= {"cpu:0", "my-npu:0", "numpy:0"}


@pytest.mark.parametrize("name", ["numpy", pytest.param("my-npu", marks=pytest.mark.slow)])
def test_it_conforms(python, name):
    report = json.loads(python("-m", "ferrule", "conformance", "--backend", name, "--json"))
    assert (report["failed"], report["unsupported"]) == (0, 0)
    assert report["passed"] > 0
    assert report["decomposed"] > 0


GENERATE = """
import json
from ferrule import runtime

def answer(backend):
    with runtime.load("HuggingFaceTB/SmolLM2-135M-Instruct", backend, strict=True) as model:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        result = model.chat(question, max_tokens=16, temperature=0)
        return {"devices": list(model.placement.ops), "tokens": result.tokens, "text": result.text}

print(json.dumps([answer("numpy"), answer("cpu")]))
"""


def test_it_runs_a_real_model_strictly_with_the_cpus_tokens(python):
    ours, cpu = json.loads(python("-c", GENERATE))
    assert (ours["devices"], cpu["devices"]) == (["numpy:0"], ["cpu:0"])
    assert ours["tokens"] == cpu["tokens"]
    assert "Paris" in ours["text"]
