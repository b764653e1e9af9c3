"""Finds a peer's best settings for each phase."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterable, Mapping

from .job import Job
from .peers import Peer, Process, Settings, spelled
from .rounds import rested_rate

_DECODE_TOKENS = 8
_MOST_PASSES = 8


def best(
    peer: Peer,
    job: Job,
    starts: Mapping[str, Settings],
    flags: Iterable[str],
    seconds: float,
    stack: contextlib.ExitStack,
) -> dict[str, Process]:
    """A process for each phase, which `stack` will close. Each of `flags` is flipped alone in that
    phase's start, and the flips that help are kept. Each candidate runs for about `seconds`."""
    processes: dict[str, Process] = {}

    def process(settings: Settings) -> Process:
        if (key := spelled(settings)) not in processes:
            processes[key] = stack.enter_context(contextlib.closing(Process(peer, job, settings)))
        return processes[key]

    # A quantized cache of values needs flash attention.
    forced = {"-fa": 1} if job.cache.startswith("q") else {}
    flags = [flag for flag in flags if flag not in forced]
    chosen = {}
    for phase, tokens in job.tokens.items():
        start = {**starts[phase], **forced}
        if flags and seconds:
            flips = [{flag: 1 - start[flag]} for flag in flags]
            candidates = [process(start | flip) for flip in ({}, *flips)]
            # A prompt is tried whole, since the best settings depend on its length.
            length = min(tokens, _DECODE_TOKENS) if phase == "decode" else tokens
            usual, *flipped = _race(peer, candidates, phase, length, seconds)
            for flip, rate in zip(flips, flipped, strict=True):
                start |= flip if rate > usual else {}
        chosen[phase] = start
    winners = {phase: process(settings) for phase, settings in chosen.items()}
    for loser in set(processes.values()) - set(winners.values()):
        loser.close()
    return winners


def _race(
    peer: Peer, candidates: list[Process], phase: str, tokens: int, seconds: float
) -> list[float]:
    """Each one's best rate, since a disturbance only ever slows it."""
    deadline = time.perf_counter() + seconds * len(candidates)
    rates = [0.0] * len(candidates)
    for _ in range(_MOST_PASSES):
        for index, candidate in enumerate(candidates):
            rates[index] = max(rates[index], rested_rate(candidate, phase, tokens))
        if time.perf_counter() > deadline:
            break
    for candidate, rate in zip(candidates, rates, strict=True):
        print(f"  {peer.name} {spelled(candidate.settings)}: {phase} {rate:.1f}", file=sys.stderr)
    return rates
