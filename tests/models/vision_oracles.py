"""Holds a model that sees to its oracle's ids and logits, for a conversation with pictures."""

import functools
import pkgutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from ferrule import runtime

CASES = {
    "smolvlm": "tests.models.smolvlm_files:saved_smolvlm",
    **{
        name: f"tests.models.encoder_cases:{name}"
        for name in ("gemma4", "gemma4_e2b", "qwen35", "qwen35_moe", "deepseek_ocr")
    },
}
"""Each saves a tiny random model in an empty folder, and gives its `Seen`."""
_QUICK = {"smolvlm"}
_SCRATCH = tempfile.TemporaryDirectory()


class Seen(NamedTuple):
    source: Path
    options: dict
    """For the load, such as `mmproj`."""
    messages: list
    ids: list
    """Of the whole prompt, with the placeholder's at each of a picture's rows."""
    logits: np.ndarray
    """A row for each id."""


def noise(height, width, seed=0):
    """Blots with grain on them, so that both resizing and a pixel's place matter."""
    random = np.random.default_rng(seed)
    blots = random.integers(0, 200, (height // 5 + 1, width // 5 + 1, 3)).repeat(5, 0).repeat(5, 1)
    return (blots[:height, :width] + random.integers(0, 56, (height, width, 3))).astype(np.uint8)


def user(*parts):
    """A message of texts and pictures."""
    content = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x}
        for x in parts
    ]
    return {"role": "user", "content": content}


@functools.cache
def seen(case):
    """No test may change its files."""
    (folder := Path(_SCRATCH.name, case)).mkdir()
    return pkgutil.resolve_name(CASES[case])(folder)


def assert_seen(case, backend, **options):
    """At every position of the prompt, and then in a reply, whose steps must agree with a prompt's.
    Nothing may fall back."""
    options = {"kv_type": "f32", "strict": True, "threads": 1, **case.options, **options}
    bound = 1e-3 * case.logits.std()
    with runtime.load(case.source, backend, **options) as model:
        assert model.info.modalities == ("text", "image")
        prompt = model.chat(case.messages, max_tokens=0).prompt
        assert prompt == case.ids
        assert np.abs(model.logits(prompt) - case.logits).max() < bound
        reply = model.chat(case.messages, max_tokens=3, logprobs=8, seed=0, ignore_eos=True)
        later = model.logits(reply.prompt + reply.tokens)[len(prompt) : -1]
        for found, logits in zip(reply.logprobs, [case.logits[-1], *later], strict=True):
            expected = (logits - np.logaddexp.reduce(logits))[[*found.top]]
            assert np.abs([*found.top.values()] - expected).max() < 2 * bound


class VisionChecks:
    backend: str

    @pytest.mark.parametrize(
        "case", [pytest.param(x, marks=[] if x in _QUICK else pytest.mark.slow) for x in CASES]
    )
    def test_pictures_give_the_logits_of_their_oracle(self, case):
        assert_seen(seen(case), self.backend, deterministic=True)

    @pytest.mark.slow
    def test_a_projector_runs_apart_from_its_model(self):
        case = seen("smolvlm")
        assert_seen(case, self.backend, deterministic=True, mmproj_device="host")
        assert_seen(case, "cpu", deterministic=True, mmproj_device=self.backend)
