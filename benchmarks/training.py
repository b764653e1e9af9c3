"""Fine-tuning's speed and peak memory on the CPU, beside PyTorch with peft.

    python benchmarks/training.py SAFETENSORS_FOLDER MODEL.gguf...

Each side trains rank 16 on all seven matrices of each block with AdamW, on one sequence in which
every token is scored. A round starts a fresh process for each, which takes one step to warm up and
is timed over the next. Memory is that process's peak resident size, imports and all.
"""

from __future__ import annotations

import argparse
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
from measuring import cpu_name, in_new_process, in_turns, spread

from ferrule.train.example import Example


def measure(
    source: Path, threads: int, tokens: int, options: dict[str, Any]
) -> tuple[float, float]:
    """Tokens a second, and MiB."""
    if source.is_dir():
        from trainers.peer import Peer

        trainer: Any = Peer(source, threads, **options)
    else:
        from trainers.ours import learner

        trainer = learner(source, threads, micro_batch=tokens, **options)
    ids = np.random.default_rng(0).integers(0, 1000, tokens + 1)
    batch = [Example(ids, np.ones(len(ids), bool))]
    trainer.step(batch, 1e-4)
    started = time.perf_counter()
    trainer.step(batch, 1e-4)
    seconds = time.perf_counter() - started
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return tokens / seconds, int(peak) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--dtype", default="float32", help="of the peer's frozen weights")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=512)
    args = parser.parse_args()

    runs: dict[str, tuple[Path, dict[str, Any]]] = {}
    for source in (args.folder, *args.models):
        name, options = ("PyTorch", {"dtype": args.dtype}) if source.is_dir() else (source.stem, {})
        runs[name] = source, options | {"recompute": False}
        runs[f"{name}, recomputing"] = source, options | {"recompute": True}

    def measured(name: str) -> Any:
        return in_new_process(measure, runs[name][0], args.threads, args.tokens, runs[name][1])

    samples = in_turns(runs, measured, args.rounds)

    cpu = cpu_name()
    print(f"{cpu}, {args.threads} threads; median (range) of {args.rounds} rounds\n")
    print("| Run | Tokens/s | Ratio | Peak MiB | Ratio |\n|---|---|---|---|---|")
    for name in runs:
        own = np.array(samples[name])
        ratios = own / samples["PyTorch"]
        cells = [spread(x[:, at].tolist(), n) for at in (0, 1) for x, n in ((own, 0), (ratios, 2))]
        print(f"| {' | '.join([name, *cells])} |")


if __name__ == "__main__":
    main()
