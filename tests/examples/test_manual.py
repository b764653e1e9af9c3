"""Runs the manual's Python, a page at a time, among tiny files with the names that it uses."""

import contextlib
import re
import shutil
from pathlib import Path

import anthropic
import numpy as np
import openai
import pytest
import soundfile
from PIL import Image

from ferrule import ir, runtime, train
from ferrule.engine import projectors
from ferrule_cpu.backend import CpuBackend
from tests.drafters.targets import speculation, target
from tests.engine.dots import Dots, write_dots
from tests.models.tiny import write_llama
from tests.speech.files import write_files
from tests.speech.oracle import RATE, oracle, recording

ROOT = Path(__file__).parents[2]
PAGES = {
    page.stem: blocks
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (blocks := re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text(encoding="utf-8")))
}
TESTED_ELSEWHERE = {
    "backends": "plugin/test_contract.py",
    "kernelkit": "examples/test_kernelkit_backend.py",
    "new-architecture": "models/test_plugins.py",
}


def adapters(monkeypatch):
    for name in ("facts", "style"):
        train.finetune("model.gguf", [{"text": name}], f"{name}.gguf", steps=1)


def drafters(monkeypatch):
    shutil.copy(target("qwen3_5_text").path, "qwen3.5.gguf")
    shutil.copy(target("llama").path, "target.gguf")
    shutil.copy(speculation("eagle3")["draft"], "eagle3.gguf")


def placement(monkeypatch):
    shutil.copy(target("mixtral").path, "experts.gguf")


def speech(monkeypatch):
    model, projector = write_files(Path.cwd(), oracle())
    model.rename("pocket.gguf")
    projector.rename("mmproj-pocket.gguf")
    soundfile.write("me.wav", recording(1), RATE)


def vision(monkeypatch):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    write_llama(Path("model.gguf"), metadata={"tokenizer.chat_template": template})
    write_dots(Path("mmproj-model.gguf"), 64)
    Image.new("RGB", (4, 3)).save("photo.jpg")
    monkeypatch.setattr(projectors, "find_projector", lambda name: Dots)


FILES = {each.__name__: each for each in (adapters, drafters, placement, speech, vision)}


@pytest.mark.parametrize("page", [page for page in PAGES if page not in TESTED_ELSEWHERE])
def test_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(write_llama(Path("model.gguf")), "small.gguf")
    if page in FILES:
        FILES[page](monkeypatch)
    with contextlib.ExitStack() as opened:
        load = runtime.load
        monkeypatch.setattr(runtime, "load", lambda *a, **k: opened.enter_context(load(*a, **k)))
        question = {"role": "user", "content": "Hi"}
        names = {
            **{"np": np, "ir": ir, "runtime": runtime, "model": runtime.load("small.gguf", "cpu")},
            **{"messages": [question], "question": question},
            **{"answer": {"role": "assistant", "content": "Hello"}, "run": str, "play": len},
            **{"MyBackend": CpuBackend, "openai": openai, "anthropic": anthropic},
        }
        for block in PAGES[page]:
            exec(compile(block, f"{page}.md", "exec"), names)


def test_the_other_pages_have_their_tests():
    for page, test in TESTED_ELSEWHERE.items():
        assert f"{page}.md" in (ROOT / "tests" / test).read_text(encoding="utf-8")
