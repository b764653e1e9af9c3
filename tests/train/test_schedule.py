import pytest

from ferrule.train.options import TrainingOptions
from ferrule.train.schedule import Schedule


def schedule(count=10, **options):
    return Schedule(TrainingOptions(**options), count)


def test_each_epoch_has_every_example_once_in_a_new_order():
    run = schedule(batch_size=4, epochs=2)
    batches = [run.batch(step) for step in range(run.steps)]
    assert list(map(len, batches)) == [4, 4, 2] * 2
    first, second = ([x for batch in batches[at : at + 3] for x in batch] for at in (0, 3))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert [schedule(batch_size=4, steps=99).batch(step) for step in (4, 0)] == batches[4::-4]
    assert schedule(batch_size=4, seed=1).batch(0) != batches[0]
    assert schedule(batch_size=4, shuffle=False).batch(4) == [4, 5, 6, 7]


def test_a_small_set_gets_enough_steps_by_default():
    assert (schedule(4).steps, schedule(800).steps) == (60, 300)


def test_a_cosine_by_hand():
    run = schedule(steps=6, warmup_steps=2, lr=1, min_lr=0.2, schedule="cosine")
    assert [run.lr(step) for step in (0, 1, 2, 4)] == pytest.approx([0, 0.5, 1, 0.6])


@pytest.mark.slow
@pytest.mark.parametrize("warmup", [0, 5, 40])
@pytest.mark.parametrize("floor", [None, 0, 1e-4])
def test_rates_equal_transformers(warmup, floor):
    import torch
    from transformers import get_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1e-3)
    if floor is None:
        oracle, options = get_scheduler("constant_with_warmup", optimizer, warmup), {}
    else:
        oracle = get_scheduler("cosine_with_min_lr", optimizer, warmup, 30, {"min_lr": floor})
        options = {"schedule": "cosine", "min_lr": floor}
    run = schedule(steps=30, lr=1e-3, warmup_steps=warmup, **options)
    for step in range(30):
        assert run.lr(step) == pytest.approx(oracle.get_last_lr()[0], rel=1e-12)
        optimizer.step()
        oracle.step()
