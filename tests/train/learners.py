"""Learners on tiny models, the gradients that peft finds for them, and each backend's checks."""

import functools
import tempfile
import warnings
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

from ferrule.engine.devices import choose_devices
from ferrule.engine.options import LoadOptions
from ferrule.scheduler import registry
from ferrule.train.example import Example
from ferrule.train.learner import Learner
from ferrule.train.recipe import Recipe
from ferrule.weights import open_checkpoint
from ferrule.weights.peft import read_peft
from tests.models.oracles import _CLEAR_MARGIN, IDS, _Margins, saved_case
from tests.models.tiny import random_ids, write_llama

RANK, ALPHA = 3, 6
_SCRATCH = tempfile.TemporaryDirectory()


def learner(source, backend="cpu", **given):
    recipe = {field.name: given.pop(field.name) for field in fields(Recipe) if field.name in given}
    options = LoadOptions(**{"strict": True, "threads": 1} | given)
    devices = choose_devices(registry.installed(), backend, options)
    recipe = Recipe(**{"rank": RANK, "alpha": ALPHA, "micro_batch": 80} | recipe)
    return Learner(open_checkpoint(source), devices, options, recipe)


def example(ids, prompt=1):
    return Example(np.array(ids, np.int32), np.arange(len(ids)) >= prompt)


def uneven(*lengths):
    return [example(random_ids(n, seed), 1 + n // 3) for seed, n in enumerate(lengths)]


def flat(pairs):
    return np.concatenate([x for name in sorted(pairs) for x in pairs[name]], axis=None)


def randomise(trained):
    """With b at zero, a has no gradient."""
    random, pairs = np.random.default_rng(0), trained.adapter()
    trained.assign({name: (a, random.normal(0, 0.05, b.shape)) for name, (a, b) in pairs.items()})


BATCH = [example(IDS[:33], 5), example(IDS[33:35]), example(IDS[35:], 20)]
"""Longer than the windows. Run together, they must not see each other."""


@functools.cache
def peft_gradients(case):
    """The model, a random adapter on its linear layers, and their loss and gradients."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    base, folder = saved_case(case)[0], Path(_SCRATCH.name, case)
    source = base if base.is_dir() else base.parent
    config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=_linears(source))
    with warnings.catch_warnings(action="ignore"):
        oracle = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        oracle = peft.get_peft_model(oracle, config)
    trained = [x for x in oracle.parameters() if x.requires_grad]

    def as_gguf():
        with warnings.catch_warnings(action="ignore"):
            oracle.save_pretrained(folder)
        pairs = read_peft(folder, open_checkpoint(source)).pairs.items()
        return {n: (x.a.values().copy(), x.b.values() * x.scale * RANK / ALPHA) for n, x in pairs}

    def loss_of(each):
        ids, scored = torch.tensor(each.tokens).long(), torch.tensor(each.scored[1:])
        logits = oracle(ids[None, :-1]).logits[0]
        return torch.nn.functional.cross_entropy(logits[scored], ids[1:][scored], reduction="sum")

    for seed in range(20):
        torch.manual_seed(seed)
        for values in trained:
            values.data.normal_(0.0, 0.1)
        with _Margins() as margins:
            loss = sum(map(loss_of, BATCH))
        if margins.least > _CLEAR_MARGIN:
            break
    pairs = as_gguf()
    for values, gradient in zip(trained, torch.autograd.grad(loss, trained), strict=True):
        values.data = gradient
    return source, pairs, loss.item() / sum(each.scored.sum() for each in BATCH), as_gguf()


def _linears(source):
    import torch
    from transformers import AutoModelForCausalLM

    modules = AutoModelForCausalLM.from_pretrained(source).named_modules()
    names = (name for name, x in modules if isinstance(x, torch.nn.Linear) and ".layers." in name)
    return [name for name in names if not name.endswith(("router.proj", "shared_expert_gate"))]


def assert_gradients(case, backend, **options):
    source, pairs, loss, expected = peft_gradients(case)
    with learner(source, backend, **{"recompute": True} | options) as trained:
        assert trained.adapter().keys() == pairs.keys()
        trained.assign(pairs)
        assert trained.loss(BATCH) == pytest.approx(loss, rel=1e-4)
        assert trained.step(BATCH, 0).loss == pytest.approx(loss, rel=1e-4)
        for name, found in trained.adapter("gradients").items():
            for ours, theirs in zip(found, expected[name], strict=True):
                assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs), name
        return trained.placement


class TrainingChecks:
    backend: str

    @pytest.mark.parametrize(
        "case",
        [
            "qwen3_5_moe_text",
            *(pytest.param(x, marks=pytest.mark.slow) for x in ("llama", "gemma4_text", "gpt_oss")),
        ],
    )
    def test_gradients_are_those_of_peft(self, case):
        placement = assert_gradients(case, self.backend)
        elsewhere = {id: n for id, n in placement.ops.items() if id != f"{self.backend}:0"}
        # Gemma 4's table of per-layer embeddings stays on the host, where it is looked up.
        assert elsewhere == ({"cpu:0": 1} if case == "gemma4_text" else {})
        assert not placement.decomposed and not placement.fallbacks

    @pytest.mark.parametrize(
        "optimizer",
        ["adamw_q8_0", *(pytest.param(x, marks=pytest.mark.slow) for x in ("adamw", "adamw_f16"))],
    )
    def test_a_quantized_model_trains_as_on_the_cpu(self, tmp_path, optimizer):
        path, losses = tmp_path / "tiny.gguf", []
        write_llama(path, ("q8_0", "q4_0", "f16"), layers=1)
        for backend in "cpu", self.backend:
            with learner(path, backend, optimizer=optimizer, micro_batch=24) as trained:
                losses.append([trained.step(uneven(9, 14, 7), 1e-2).loss for _ in range(6)])
        assert losses[1] == pytest.approx(losses[0], rel=0.02)
        assert losses[1][-1] < 0.75 * losses[1][0]

    @pytest.mark.parametrize(
        "options",
        [{"offload": True}, pytest.param({"gpu_layers": 1}, marks=pytest.mark.slow)],
        ids=str,
    )
    def test_the_host_takes_a_part_and_the_steps_are_the_same(self, tmp_path, options):
        write_llama(path := tmp_path / "tiny.gguf")
        results = []
        for given in {}, {"micro_batch": 16} | options:
            with learner(path, self.backend, eps=1e-3, **given) as trained:
                start = flat(trained.adapter())
                for batch in uneven(9, 14, 7), uneven(17, 5):
                    trained.step(batch, 1e-2)
                results.append(flat(trained.adapter()) - start)
                homes = trained._scheduler._holder
                away = [homes(f"blk.0.{x}").info.host for x in ("gradients", "first", "second")]
                assert away == [bool(given)] * 3
        assert np.linalg.norm(results[1] - results[0]) < 1e-3 * np.linalg.norm(results[0])
