"""What a decode step costs on the host, when its launch does nothing.

    python -m tests.cuda.emulation --idle python benchmarks/overhead.py MODEL.gguf...

That runs it on the tests' stand-in for the CUDA driver, with launches switched off. The figure is
the thread's time for each greedy token of `generate()`: the engine, the scheduler, the backend, the
bindings and detokenizing, and also the stand-in's copies. It leaves out a real driver's own time.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from ferrule import runtime
from ferrule.ir import Array
from ferrule.kernelkit.stream import _Buffer

TOKENS = 64


def step_seconds(path: Path, rounds: int) -> Iterator[float]:
    """One figure for each round, which includes its share of setting the request up."""
    read = _Buffer.read

    def blanked(buffer: _Buffer, offset: int, data: Array) -> None:
        read(buffer, offset, data)
        data.fill(0)  # No kernel has written it, so it may hold ids that no token has.

    with (
        runtime.load(path, "cuda", strict=True) as model,
        mock.patch.object(_Buffer, "read", blanked),
    ):

        def seconds() -> float:
            started = time.thread_time()
            result = model.generate([1], max_tokens=TOKENS, temperature=0, ignore_eos=True)
            return (time.thread_time() - started) / len(result.tokens)

        seconds()
        for _ in range(rounds):
            yield seconds()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=100)
    args = parser.parse_args()

    print("| Model | Microseconds a step: median | Least |")
    print("|---|---|---|")
    for path in args.models:
        times = [1e6 * seconds for seconds in step_seconds(path, args.rounds)]
        print(f"| {path.stem} | {statistics.median(times):.0f} | {min(times):.0f} |", flush=True)


if __name__ == "__main__":
    main()
