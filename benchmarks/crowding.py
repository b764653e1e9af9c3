"""The CPU backend's speed when it must share its cores, as ratios to its speed alone.

    python benchmarks/crowding.py MODEL.gguf

A neighbour is a process in a busy loop, which the system may put on any core. The conditions take
turns, and each round gives one ratio. The model stays loaded, once for each count of threads, and
is timed as in cpu_speed.py. Cores are counted as the backend does for its default threads.

Last comes the CPU time of this process while it holds one such model and does nothing. That is
counted from the end of a request, so it includes the threads' wait for more work.
"""

from __future__ import annotations

import argparse
import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from contest.job import Job, Runner
from contest.ours import Ferrule
from contest.rounds import rested_rate
from measuring import cpu_name, header, in_turns, row, spread

from ferrule import FerruleError
from ferrule_cpu import system

ALONE = "Default threads"
IDLE_SECONDS = 2

# It watches its parent, so that a benchmark that is killed leaves no core busy.
_NEIGHBOUR = """
import os
parent = os.getppid()
print(flush=True)
while os.getppid() == parent:
    sum(range(100_000))
"""


@contextlib.contextmanager
def busy(neighbours: int) -> Iterator[None]:
    """All of them are in their loops when the block starts, and gone when it ends."""
    command = [sys.executable, "-I", "-S", "-c", _NEIGHBOUR]
    with contextlib.ExitStack() as stack:
        for _ in range(neighbours):
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            if not (process.stdout and process.stdout.readline()):
                sys.exit("error: a neighbour process did not start")
        yield


@dataclass(frozen=True)
class Crowded:
    runner: Runner
    neighbours: int

    def rate(self, phase: str, tokens: int) -> float:
        with busy(self.neighbours):
            return self.runner.rate(phase, tokens)


def conditions(cores: int) -> dict[str, tuple[int, int]]:
    """The threads and the neighbours of each."""
    return {
        ALONE: (cores, 0),
        "One busy neighbour": (cores, 1),
        "A busy neighbour for each core": (cores, cores),
        "2 threads for each core": (2 * cores, 0),
        "4 threads for each core": (4 * cores, 0),
    }


def show_rates(path: Path, cores: int, tokens: dict[str, int], rounds: int) -> None:
    wanted = conditions(cores)
    with contextlib.ExitStack() as stack:
        models = {
            threads: stack.enter_context(contextlib.closing(Ferrule(Job(path, threads, tokens))))
            for threads in sorted({threads for threads, _ in wanted.values()})
        }
        runners = {
            name: Crowded(models[threads], neighbours)
            for name, (threads, neighbours) in wanted.items()
        }
        phases = [interleaved(runners, phase, count, rounds) for phase, count in tokens.items()]
    columns = (cell for phase, n in tokens.items() for cell in (f"{phase.title()} of {n}", "Ratio"))
    header("Condition", "Threads", "Neighbours", *columns)
    for name, counts in wanted.items():
        cells = []
        for rates in phases:
            ratios = [a / b for a, b in zip(rates[name], rates[ALONE], strict=True)]
            cells += [spread(rates[name], 1), "" if name == ALONE else spread(ratios, 2)]
        row(name, *map(str, counts), *cells)


def interleaved(
    runners: Mapping[str, Runner], phase: str, tokens: int, rounds: int
) -> dict[str, list[float]]:
    return in_turns(runners, lambda name: rested_rate(runners[name], phase, tokens), rounds)


def idle_milliseconds(job: Job, rounds: int) -> list[float]:
    used = []
    with contextlib.closing(Ferrule(job)) as model:
        for _ in range(rounds):
            model.rate("decode", 2)
            started = time.process_time()
            time.sleep(IDLE_SECONDS)
            used.append(1000 * (time.process_time() - started))
    return used


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt", type=int, default=256)
    parser.add_argument("--decode", type=int, default=64)
    args = parser.parse_args()
    if min(args.rounds, args.prompt, args.decode) < 1:
        parser.error("--rounds, --prompt and --decode must be 1 or more")
    if not args.model.is_file():
        parser.error(f"there is no file {args.model}")

    cores, tokens = system.default_threads(), {"prefill": args.prompt, "decode": args.decode}
    name = cpu_name()
    print(f"{name}, {cores} cores; {args.model.stem}")
    print(f"Tokens/s, median (range) of {args.rounds} rounds")
    show_rates(args.model, cores, tokens, args.rounds)
    used = idle_milliseconds(Job(args.model, cores, {"decode": 2}), args.rounds)
    print(f"\nLoaded and idle for {IDLE_SECONDS} s: {spread(used, 1)} ms of CPU time")


if __name__ == "__main__":
    try:
        main()
    except FerruleError as error:
        sys.exit(f"error: {error}")
