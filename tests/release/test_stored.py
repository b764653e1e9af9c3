"""What users stored with an earlier release opens whole."""

import shutil

import gguf
import numpy as np
import pytest

from ferrule import runtime
from tests.models.tiny import random_ids, write_llama
from tests.models.vision_oracles import user
from tests.release import samples
from tests.release.samples import ADAPTER, MODEL, STATES, STORED, answer, finetune, loaded

IDS = random_ids(20)


def test_a_converted_model_and_its_adapter_give_the_logits_of_their_sum(tmp_path):
    base, pairs = (
        {x.name: gguf.dequantize(x.data, x.tensor_type) for x in gguf.GGUFReader(path).tensors}
        for path in (MODEL, ADAPTER)
    )
    name = "blk.0.attn_q.weight"
    summed = base | {name: base[name] + pairs[f"{name}.lora_b"] @ pairs[f"{name}.lora_a"]}
    plain = write_llama(tmp_path / "sum.gguf", layers=1, width=32, tensors=summed)
    with runtime.load(plain, "cpu") as oracle, loaded(lora=ADAPTER) as model:
        expected = oracle.logits(IDS)
        errors = [np.abs(model.logits(IDS, lora=[x]) - expected).max() for x in (1, 0)]
        assert model.tokenize("é<s>") == oracle.tokenize("é<s>")
    assert errors[0] < 0.1 * expected.std() < errors[1] / 3


def test_a_converted_projector_gives_the_logits_of_its_source():
    with (
        np.load(samples.SEEN) as seen,
        runtime.load(samples.SEEING, "cpu", mmproj=samples.EYES) as model,
    ):
        reply = {"role": "assistant", "content": "Dots."}
        messages = [user(seen["arr_0"], "What?"), reply, user("And\0", seen["arr_1"], "\nthis?")]
        prompt = model.chat(messages, max_tokens=0).prompt
        assert prompt == seen["ids"].tolist()
        assert (
            np.abs(model.logits(prompt)[-4:] - seen["logits"]).max() < 0.01 * seen["logits"].std()
        )


@pytest.mark.parametrize("name", STATES)
def test_a_saved_state_is_a_hit_and_gives_the_same_answer(name):
    options, content = STATES[name]
    with loaded(**options) as cold, loaded(**options) as warm:
        ids = warm.restore_state(STORED / f"{name}.zip")
        expected, found = answer(cold, content), answer(warm, content)
    assert (found.prompt, found.stats.cached_tokens, found.tokens) == (ids, 32, expected.tokens)
    scores = [[x.logprob for x in result.logprobs] for result in (found, expected)]
    assert scores[0] == pytest.approx(scores[1], abs=0.05)


@pytest.mark.parametrize("optimizer", samples.OPTIMIZERS)
def test_a_checkpoint_goes_on_as_an_unbroken_run_does(tmp_path, optimizer):
    shutil.copy(STORED / f"checkpoint-1-{optimizer}.checkpoint", tmp_path / "old.checkpoint")
    runs = [
        finetune(tmp_path / f"{name}.gguf", optimizer, 2 * samples.STEPS, resume=name == "old")
        for name in ("old", "new")
    ]
    losses = [[step.loss for step in run.history] for run in runs]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    old, new = (gguf.GGUFReader(run.adapter).tensors[1].data for run in runs)
    assert np.linalg.norm(old - new) < 0.15 * np.linalg.norm(new)
