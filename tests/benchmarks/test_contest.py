"""The method of the CPU benchmarks. The peers' driver needs their builds, and is not run here."""

import contextlib
from pathlib import Path

import pytest

from benchmarks import synthetic
from benchmarks.contest import peers, rounds, trial
from benchmarks.contest.job import ContestError, Job
from benchmarks.contest.ours import Ferrule
from benchmarks.contest.rounds import OURS, play
from ferrule import runtime

TOKENS = {"prefill": 20, "decode": 6}


@pytest.fixture(autouse=True)
def no_rest(monkeypatch):
    monkeypatch.setattr(rounds, "_REST_SECONDS", 0)


class Scripted:
    def __init__(self, *rates):
        self._rates = iter(rates)

    def rate(self, phase, tokens):
        return next(self._rates)


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_ferrule_at_a_depth_continues_its_prefix_and_computes_no_more(tmp_path, monkeypatch, cache):
    synthetic.write(path := tmp_path / "m.gguf", synthetic.SIZES["tiny"], "F32")
    with contextlib.closing(Ferrule(Job(path, 1, TOKENS, depth=64, cache=cache))) as ours:
        runner, steps = ours._model._engine._runner, []

        def recorded(chunks, select, run=runner.run):
            steps.extend((chunk.sequence.cached, chunk.count) for chunk in chunks)
            return run(chunks, select)

        monkeypatch.setattr(runner, "run", recorded)
        assert ours.rate("prefill", 20) > 0 and ours.rate("decode", 6) > 0
        assert steps == [(64, 20), *((64 + step, 1) for step in range(6))]
        continued = ours.generate([7], 12)
    with runtime.load(path, "cpu", threads=1, kv_type=cache) as model:
        assert continued == model.generate([*ours.prefix, 7], max_tokens=12, seed=0).tokens


def test_each_round_is_held_to_the_peer_with_the_better_median():
    runners = {OURS: Scripted(12, 30, 20), "a": Scripted(11, 8, 9), "b": Scripted(6, 10, 10)}
    outcome = play(runners, "decode", 1, 3, ceiling=iter([24, 40, 20]).__next__)
    assert outcome.ratios == [2, 3, 2]
    assert outcome.shares(OURS) == [0.5, 0.75, 1]


def test_only_a_peer_far_behind_the_other_is_dropped():
    runners = {OURS: Scripted(1, 1), "a": Scripted(5), "b": Scripted(10, 4), "c": Scripted(7, 2)}
    outcome = play(runners, "decode", 1, 2, drop=0.6)
    assert outcome.rates == {OURS: [1, 1], "a": [5], "b": [10, 4], "c": [7, 2]}
    assert outcome.ratios == [0.1, 0.25]


@pytest.mark.parametrize(("cache", "flash"), [("f16", 0), ("q8_0", 1)])
def test_a_trial_keeps_the_flips_that_help_each_phase(monkeypatch, cache, flash):
    gains = {
        "prefill": {"-fa": 3, "-rtr": -1, "-mqkv": -1, "-muge": 1},
        "decode": {"-fa": -1, "-rtr": 2, "-mqkv": 1, "-muge": -1},
    }
    running = set()

    class Process:
        def __init__(self, peer, job, settings):
            self.settings = settings
            running.add(self)

        def rate(self, phase, tokens):
            return 10 + sum(gains[phase][flag] * on for flag, on in self.settings.items())

        def close(self):
            running.discard(self)

    monkeypatch.setattr(trial, "Process", Process)
    usual, job = peers.USUAL[peers.IK], Job(Path(), 1, TOKENS, cache=cache)
    with contextlib.ExitStack() as stack:
        peer = peers.Peer(peers.IK, Path())
        best = trial.best(peer, job, dict.fromkeys(TOKENS, usual), usual, 1, stack)
        assert best["prefill"].settings == {"-fa": 1, "-rtr": 0, "-mqkv": 0, "-muge": 1}
        assert best["decode"].settings == {"-fa": flash, "-rtr": 1, "-mqkv": 1, "-muge": 0}
        assert running == set(best.values())
    assert not running


def test_a_peer_that_fails_is_quoted(tmp_path):
    (driver := tmp_path / "driver").write_text("#!/bin/sh\necho no such tensor >&2; exit 3\n")
    driver.chmod(0o700)
    with pytest.raises(
        ContestError, match=r"-fa 1 on m\.gguf ended with status 3:\nno such tensor"
    ):
        peers.Process(peers.Peer("peer", driver), Job(Path("m.gguf"), 1, TOKENS), {"-fa": 1})


def test_a_checkout_that_is_not_built_is_named(tmp_path):
    with pytest.raises(ContestError, match=r"no libllama\.so under"):
        peers.build(peers.IK, tmp_path, tmp_path)
