"""Prefill and decode speed beside llama.cpp, on the same files with the same threads.

    python benchmarks/speed.py --llama-bench PATH/llama-bench MODEL.gguf...

Machines drift, so the two runtimes alternate, each in a fresh process, and each round gives one
ratio. Ferrule is timed by the wall clock around `generate()`, with its default sampling and
detokenizing; llama-bench does neither. Both warm up first, and both use an f16 cache. llama.cpp
runs with flash attention on and off, and each cell takes the setting with the better median.

For a GPU, name it for each side: `--backend vulkan:0 --peer-device Vulkan0`.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import subprocess
import time
from pathlib import Path

from measuring import Speeds, in_new_process, in_turns, spread

from ferrule import runtime


def ferrule_speeds(
    backend: str, path: Path, threads: int, prompt: int, decode: int, **options: object
) -> Speeds:
    options |= {"threads": threads, "strict": True, "prefix_cache": False}
    with runtime.load(path, backend, **options) as model:
        ids = random.Random(0).choices(range(model.info.vocabulary), k=prompt)

        def seconds(ids: list[int], tokens: int) -> float:
            started = time.perf_counter()
            result = model.generate(ids, max_tokens=tokens, ignore_eos=True, seed=0)
            elapsed = time.perf_counter() - started
            assert len(result.tokens) == tokens and not result.stats.cached_tokens
            return elapsed

        seconds(ids[::-1], 2)
        return {"prefill": prompt / seconds(ids, 1), "decode": decode / seconds(ids[:1], decode)}


def peer_speeds(
    program: Path,
    device: str | None,
    path: Path,
    threads: int,
    prompt: int,
    decode: int,
    flash: str,
) -> Speeds:
    flags = {
        "-m": path,
        "-t": threads,
        "-p": prompt,
        "-n": decode,
        "-fa": int(flash == "on"),
        "-r": 1,
        "-o": "json",
        **({"-dev": device, "-ngl": 999} if device else {}),
    }
    command = [str(program), *(str(word) for flag in flags.items() for word in flag)]
    rows = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return {"prefill" if row["n_prompt"] else "decode": row["avg_ts"] for row in rows}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--llama-bench", required=True, type=Path)
    parser.add_argument("--backend", default="cpu:0", help="a device id")
    parser.add_argument("--peer-device", help="the same device, as llama.cpp names it")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--decode", type=int, default=128)
    args = parser.parse_args()

    name = {device.id: device.name for device in runtime.devices()}[args.backend]
    print(f"{name}, {args.threads} threads; tokens/s, median (range) of {args.rounds} rounds\n")
    print("| Model | Phase | Ferrule | llama.cpp | Its flash attention | Ratio |")
    print("|---|---|---|---|---|---|")
    for path in args.models:
        job = path, args.threads, args.prompt, args.decode

        def measure(runner: str, job: tuple[Path, int, int, int] = job) -> Speeds:
            if runner == "ferrule":
                return in_new_process(ferrule_speeds, args.backend, *job)
            return peer_speeds(args.llama_bench, args.peer_device, *job, runner)

        samples = in_turns(("on", "ferrule", "off"), measure, args.rounds)
        for phase in ("prefill", "decode"):
            speeds = {runner: [sample[phase] for sample in samples[runner]] for runner in samples}
            _, flash = max((statistics.median(speeds[flash]), flash) for flash in ("on", "off"))
            ours, theirs = speeds["ferrule"], speeds[flash]
            ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
            cells = path.stem, phase, spread(ours, 1), spread(theirs, 1), flash, spread(ratios, 2)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
