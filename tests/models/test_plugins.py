"""An architecture from another package: the one that docs/new-architecture.md writes."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.convert.folders import VOCABULARY, byte_level
from tests.models.configs import SHARED
from tests.models.files import change_config
from tests.models.oracles import IDS, randomised

PAGE = Path(__file__).parents[2] / "docs" / "new-architecture.md"
LOGITS = f"""
import sys, numpy
from ferrule import runtime
out, *sources = sys.argv[1:]
models = (runtime.load(x, "cpu", kv_type="f32", strict=True, threads=1) for x in sources)
numpy.save(out, [model.logits({IDS}) for model in models])
"""


def install(site, name, entry_points):
    info = site / f"{name.replace('-', '_')}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    lines = [
        line
        for group, entries in entry_points.items()
        for line in (f"[{group}]", *map(" = ".join, entries.items()))
    ]
    (info / "entry_points.txt").write_text("\n".join(lines))


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """A fresh interpreter, with the page's package and one that is broken."""
    site = tmp_path_factory.mktemp("site")
    files = dict(re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)^```", PAGE.read_text(), re.M | re.S))
    project = tomllib.loads(files.pop("pyproject.toml"))["project"]
    install(site, project["name"], project["entry-points"])
    install(site, "broken", {"ferrule.architectures": {"broken": "broken"}})
    for name, text in (files | {"broken.py": "raise SystemExit('no licence')"}).items():
        (site / name).write_text(text)

    def call(*arguments):
        command, environment = [sys.executable, *arguments], os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return call


def saved_olmo2(folder):
    config = AutoConfig.for_model("olmo2", **SHARED | {"vocab_size": VOCABULARY, "eos_token_id": 2})
    oracle = AutoModelForCausalLM.from_config(config)
    expected = randomised(oracle, torch.float16)
    oracle.save_pretrained(folder)
    byte_level().save(str(folder / "tokenizer.json"))
    return expected


def test_it_loads_converts_and_gives_the_logits_of_transformers(python, tmp_path):
    folder, converted, out = tmp_path / "model", tmp_path / "model.gguf", tmp_path / "logits.npy"
    expected = saved_olmo2(folder)
    for command in (
        ("-m", "ferrule", "convert", folder, converted, "--type", "f16"),
        ("-c", LOGITS, out, folder, converted),
    ):
        done = python(*command)
        assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.load(out), [expected] * 2, atol=1e-3 * expected.std(), rtol=0)


def test_an_unknown_type_lists_the_plugins_and_why_one_gave_nothing(python, tmp_path):
    saved_olmo2(tmp_path)
    change_config(tmp_path, model_type="olmo9")
    message = python("-m", "ferrule", "inspect", tmp_path).stderr
    assert "mixtral, olmo2, qwen2" in message
    assert "The plugin broken failed to load: SystemExit: no licence." in message
