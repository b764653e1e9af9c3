import os
import sys

import pytest

from ferrule import runtime
from ferrule.cli import ceilings
from tests.media.files import noise, saved
from tests.models.vision_oracles import seen, user

CAT, DOG = noise(20, 30), noise(30, 20, seed=1)
BIAS = dict.fromkeys(range(64, 90), 100)
GREEDY = "--temperature=0", "--max-tokens=12", *(f"--logit-bias={id}=100" for id in BIAS)
GREEDY += ("--frequency-penalty=9",)
"""The answer is a ranking of letters, which any change to the prompt upsets."""


@pytest.fixture
def seer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, data in {"cat.png": saved(CAT), "my dog's.png": saved(DOG), "cut": b"GIF8"}.items():
        (tmp_path / name).write_bytes(data)
    return seen("smolvlm").source


def expected(source, *messages):
    with runtime.load(source) as model:
        options = {"temperature": 0, "max_tokens": 12, "frequency_penalty": 9}
        return model.chat(messages, logit_bias=BIAS, **options).text


def test_pictures_come_in_order_before_a_piped_prompt(ferrule, seer, tmp_path, monkeypatch):
    (tmp_path / "input").write_bytes(b"a\0\x1b?")
    with (tmp_path / "input").open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        images = "--image", "cat.png", "--image", "my dog's.png"
        outcome = ferrule("run", seer, *images, "-mmdev", "host", *GREEDY)
    assert outcome.out == expected(seer, user(CAT, DOG, "a\0\x1b?")) + "\n"
    assert outcome.out != expected(seer, user(DOG, CAT, "a\0\x1b?")) + "\n"


def test_a_chat_takes_pictures_and_survives_bad_ones(ferrule, seer, monkeypatch):
    keyboard, terminal = os.openpty()
    lines = ["one", "/image", "/image cut", r"/image my\ dog\'s.png ", "/image my dog's.png", "two"]
    os.write(keyboard, "\n".join([*lines, "\x04"]).encode())
    with os.fdopen(keyboard), os.fdopen(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        outcome = ferrule("run", seer, "--image", "cat.png", *GREEDY)
    first = expected(seer, question := user(CAT, "one"))
    answer = {"role": "assistant", "content": first}
    assert outcome.out == f"{first}\n{expected(seer, question, answer, user(DOG, DOG, 'two'))}\n"
    assert "/image takes a file" in outcome.err and "cut is unreadable" in outcome.err


def test_measuring_text_loads_no_projector(ferrule, seer, tmp_path, monkeypatch):
    load, kinds = runtime.load, []

    def recording(source, **options):
        model = load(source, **options)
        kinds.append("image" in model.info.modalities)
        return model

    monkeypatch.setattr(runtime, "load", recording)
    monkeypatch.setattr(ceilings, "of_device", lambda *_: ceilings.Ceilings(1, 1, "set"))
    (tmp_path / "text").write_text("a b c d e f g h i j k l")
    assert ferrule("perplexity", seer, "text", "--context", 8).status == 0
    assert ferrule("bench", seer, "-p", 2, "-n", 2, "-r", 1).status == 0
    assert kinds == [False, False]


def test_what_is_refused(ferrule, seer, model):
    for source, flags, cause in [
        ("absent.gguf", ["--image", "cut"], "The picture cut is unreadable"),
        (seer, ["--image", "absent.png"], "absent.png cannot be read"),
        (seer, ["--image", "cat.png", "--raw"], "--image needs the chat template"),
        (seer, ["--image", "cat.png", "--no-mmproj"], "takes only text"),
        (model, ["--image", "cat.png"], "takes only text"),
        (model, ["--image", "cat.png", "--mmproj", seer], "does not fit"),
    ]:
        assert ferrule("run", source, "Hi", *flags).failed_with(cause), cause
