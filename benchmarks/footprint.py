"""Time from process start to the first token, and peak memory, of `ferrule run`.

    python benchmarks/footprint.py MODEL.gguf...

The file is in the page cache. The time is for a short chat prompt. The memory is the peak resident
set, mapped file pages included, with a prompt of 512 tokens and 128 more generated; its budget is
1.1 times the file, plus the KV cache in use, plus 200 MB.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from measuring import spread

from ferrule.engine.footprint import footprint
from ferrule.engine.options import LoadOptions
from ferrule.weights import open_checkpoint

PROMPT_TOKENS, NEW_TOKENS = 512, 128


def run(path: Path, *arguments: str) -> tuple[float, int]:
    """Gives the seconds to the first byte of the answer, and the peak resident bytes."""
    command = [sys.executable, "-m", "ferrule", "run", str(path), *arguments]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{command} failed"
    return seconds, usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    print("| Model | First token, s: median (range) | Peak MB | Budget MB |")
    print("|---|---|---|---|")
    for path in args.models:
        flags = "--raw", "--ignore-eos", f"--max-tokens={NEW_TOKENS}"
        _, peak = run(path, " the" * PROMPT_TOKENS, *flags)
        per_token = footprint(open_checkpoint(path), LoadOptions()).kv_per_token
        budget = 1.1 * path.stat().st_size + per_token * (PROMPT_TOKENS + NEW_TOKENS) + 200e6
        times = [run(path, "Why is the sky blue?", "--max-tokens=4")[0] for _ in range(args.rounds)]
        first = spread(times, 2)
        print(f"| {path.stem} | {first} | {peak / 1e6:.0f} | {budget / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
