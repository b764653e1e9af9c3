"""Each optimizer against torch's, on gradients that are given to it."""

import numpy as np
import pytest
import torch

from ferrule.ir import F32
from ferrule.train.parameters import ROW
from ferrule.train.recipe import OPTIMIZERS
from tests.models.tiny import write_llama
from tests.train.learners import learner, uneven

QUANTIZED = OPTIMIZERS[1:-1]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    write_llama(path := tmp_path_factory.mktemp("tiny") / "tiny.gguf", ("q8_0",), layers=1)
    return path


def moves(tiny, optimizer, draw, steps, **options):
    """How far each parameter goes with this optimizer, and with torch's."""
    with learner(tiny, optimizer=optimizer, rank=8, **options) as trained:
        (layer,), recipe = trained._layers, trained._recipe

        def values():
            return trained.state()["blk.0.parameters"].values().astype(np.float64)

        theirs = torch.tensor(start := values())
        given = {"lr": 1e-2, "weight_decay": recipe.weight_decay}
        adam = {"betas": recipe.betas, "eps": recipe.eps}
        sgd = optimizer == "sgd"
        oracle = (
            torch.optim.SGD([theirs], **given)
            if sgd
            else torch.optim.AdamW([theirs], **given, **adam)
        )
        for trained.steps in range(1, steps + 1):
            theirs.grad = torch.tensor(gradient := draw(layer.shape))
            oracle.step()
            trained._write("blk.0.gradients", F32.encode(gradient))
            trained._update(layer, 1e-2, 1)
        assert all(np.isfinite(x.values()).all() for x in trained.state().values())
        return values() - start, theirs.numpy() - start


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_float32_equals_torch(tiny, optimizer):
    draw = np.random.default_rng(0).standard_normal
    ours, theirs = moves(tiny, optimizer, draw, 20, weight_decay=0.1, betas=(0.8, 0.95), eps=1e-3)
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("mixed", [False, True], ids=["by_row", "in_each_block"])
@pytest.mark.parametrize("optimizer", QUANTIZED)
def test_no_size_of_gradient_is_damped_or_blown_up(tiny, optimizer, mixed):
    random, sizes = np.random.default_rng(0), np.array([0, *np.logspace(-8, 0, 9)])

    def kinds(shape):
        return np.indices(shape)[int(mixed)] % len(sizes)

    def draw(shape):
        outliers = np.where(random.random(shape) < 1e-3, 30, 1)
        return sizes[kinds(shape)] * (0.5 + random.standard_normal(shape) * outliers)

    ours, theirs = moves(tiny, optimizer, draw, 300)
    assert not ours[kinds(ours.shape) == 0].any()
    for kind in range(1, len(sizes)):
        a, b = (x[kinds(x.shape) == kind] for x in (ours, theirs))
        assert a.mean() == pytest.approx(b.mean(), rel=0.1)
        assert np.linalg.norm(a - b) < 0.25 * np.linalg.norm(b)


@pytest.mark.parametrize("optimizer", QUANTIZED)
def test_a_gradient_that_vanishes_at_once_overflows_no_moment(tiny, optimizer):
    sizes = iter([1, 1e-8, 1])
    ours, _ = moves(
        tiny, optimizer, lambda shape: np.full(shape, next(sizes), float), 3, betas=(0.9, 0.0)
    )
    assert (ours < 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", QUANTIZED)
def test_the_moments_follow_gradients_that_shrink(tiny, optimizer):
    """A step changes them by less than a code, so with the nearest code they would stay."""
    random, steps = np.random.default_rng(0), iter(range(1000))

    def draw(shape):
        shrunk = next(steps) >= 100 and np.arange(ROW) % 2
        sizes = np.logspace(-6, 0, 32)[np.arange(ROW) // 2 % 32] * np.where(shrunk, 0.01, 1)
        return sizes * (1 + 0.1 * random.standard_normal(shape))

    ours, theirs = moves(tiny, optimizer, draw, 1000)
    assert ours[:, 1::2].mean() == pytest.approx(theirs[:, 1::2].mean(), rel=0.1)


def test_each_ends_300_steps_near_float32(tiny):
    def final_loss(optimizer):
        examples = uneven(*[24] * 64)
        with learner(tiny, optimizer=optimizer, micro_batch=96) as trained:
            for step in range(300):
                trained.step(examples[step % 16 * 4 :][:4], 3e-3)
            return trained.loss(examples)

    exact = final_loss("adamw")
    assert exact < 5
    assert [final_loss(x) for x in QUANTIZED] == pytest.approx([exact] * 4, rel=0.03)


@pytest.mark.parametrize(
    ("optimizer", "bits"), [*zip(OPTIMIZERS, [64, 32.125, 17.125, 15.1875, 13.125, 0], strict=True)]
)
def test_the_bits_that_moments_take(tiny, optimizer, bits):
    with learner(tiny, optimizer=optimizer) as trained:
        state = trained.state()
    parameters = state.pop("blk.0.parameters").nbytes / 4
    assert 8 * sum(x.nbytes for x in state.values()) / parameters == bits
