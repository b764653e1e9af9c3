"""The governor, against a made-up clock."""

import random

import pytest

from ferrule.engine.drafting.governor import Governor


def speedup(chance, per_drafted, per_checked, tokens=2000, noise=0.0, n_max=8, governor=None):
    """A plain step takes 1. `chance` is that of each drafted token to be right."""
    governor, draws = governor or Governor(0, n_max, backs_off=True), random.Random(0)
    done, clock, reach = 0, 0.0, 2
    while done < tokens:
        length = governor.length(reach) if governor.allows(1) else 0
        accepted = next((at for at in range(length) if draws.random() >= chance), length)
        running = (1 + per_checked * length) * draws.uniform(1 - noise, 1 + noise)
        governor.record(1, per_drafted * length, running, accepted if length else None)
        reach = governor.next_length(reach, length, accepted) if length else reach
        done, clock = done + 1 + accepted, clock + running + per_drafted * length
    return done / clock


@pytest.mark.parametrize("noise", [0, 0.2])
@pytest.mark.parametrize(
    ("chance", "per_drafted", "per_checked"),
    [(0, 0, 0.15), (0, 0.15, 0.15), (0, 1, 0), (0.3, 0.3, 0.2), (1, 1, 0.5)],
)
def test_a_drafter_that_gains_nothing_costs_little(chance, per_drafted, per_checked, noise):
    assert speedup(chance, per_drafted, per_checked, noise=noise) > 0.96


@pytest.mark.parametrize(
    ("chance", "per_drafted", "per_checked", "least"),
    [(1, 0, 0.1, 4.5), (0.8, 0.1, 0.1, 1.6), (0.6, 0.05, 0.1, 1.25)],
)
def test_one_that_gains_is_kept(chance, per_drafted, per_checked, least):
    assert speedup(chance, per_drafted, per_checked, noise=0.1) > least


def test_it_takes_a_drafter_up_again():
    governor = Governor(0, 8, backs_off=True)
    speedup(0, 0.1, 0.1, governor=governor)
    assert speedup(1, 0.1, 0.1, 500, governor=governor) > 2.5
    assert speedup(0, 0.1, 0.1, 500, governor=governor) > 0.96
