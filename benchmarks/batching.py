"""Concurrent sequences against llama.cpp's batched benchmark.

    python benchmarks/batching.py MODEL.gguf --llama-batched-bench PROGRAM

Each of Ferrule's sequences is a thread that calls `generate()`, with the default sampling, and the
wall clock times them all. llama.cpp's benchmark does not sample. It runs with flash attention on
and off, and the better median counts. "Total" counts prompt and generated tokens over the whole
time, as llama.cpp's S does. "Decode" counts only the steps in which every sequence decodes.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from measuring import Speeds, cpu_name, in_turns, spread

from ferrule import runtime


def ours(model: runtime.Model, args: argparse.Namespace) -> Speeds:
    runner, full = model._engine._runner, []

    def run(chunks: list, select: bool, run=runner.run) -> dict:
        if [chunk.count for chunk in chunks] == [1] * args.sequences:
            full.append(time.perf_counter())
        return run(chunks, select)

    def client(_: int) -> None:
        ids = random.choices(range(model.info.vocabulary), k=args.prompt)
        # The first token comes with the prompt, and llama.cpp takes `decode` steps after that.
        result = model.generate(ids, max_tokens=args.decode + 1, ignore_eos=True)
        assert len(result.tokens) == args.decode + 1 and not result.stats.cached_tokens

    with ThreadPoolExecutor(args.sequences) as pool, mock.patch.object(runner, "run", run):
        started = time.perf_counter()
        list(pool.map(client, range(args.sequences)))
        seconds = time.perf_counter() - started
    return {
        "total": args.sequences * (args.prompt + args.decode) / seconds,
        "decode": args.sequences * (len(full) - 1) / (full[-1] - full[0]),
    }


def peer(flash: str, args: argparse.Namespace) -> Speeds:
    flags = {
        "-m": args.model,
        "-t": args.threads,
        "-c": args.sequences * (args.prompt + args.decode),
        "-npp": args.prompt,
        "-ntg": args.decode,
        "-npl": args.sequences,
        "-fa": flash,
        "--output-format": "jsonl",
    }
    command = [args.llama_batched_bench, *(str(word) for flag in flags.items() for word in flag)]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    (row,) = (json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))
    return {"total": row["speed"], "decode": row["speed_tg"]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-batched-bench", required=True, type=Path)
    parser.add_argument("--sequences", type=int, default=8)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt", type=int, default=64)
    parser.add_argument("--decode", type=int, default=64)
    args = parser.parse_args()

    with runtime.load(args.model, "cpu", threads=args.threads, strict=True) as model:
        ours(model, args)  # Makes the plans.
        samples = in_turns(
            ("on", "ferrule", "off"),
            lambda name: ours(model, args) if name == "ferrule" else peer(name, args),
            args.rounds,
        )
    cpu = cpu_name()
    print(f"{cpu}, {args.threads} threads; tokens/s, median (range) of {args.rounds} rounds\n")
    print("| Rate | Ferrule | llama.cpp | Its flash attention | Ratio |\n|---|---|---|---|---|")
    for rate in ("total", "decode"):
        speeds = {name: [sample[rate] for sample in samples[name]] for name in samples}
        flash = max(("on", "off"), key=lambda name: statistics.median(speeds[name]))
        ratios = [a / b for a, b in zip(speeds["ferrule"], speeds[flash], strict=True)]
        cells = spread(speeds["ferrule"], 1), spread(speeds[flash], 1), flash, spread(ratios, 2)
        print(f"| {rate} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
