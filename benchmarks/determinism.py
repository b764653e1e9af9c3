"""What `deterministic=True` costs: its speed over that of the default, in interleaved rounds.

python benchmarks/determinism.py MODEL.gguf ... [--backend cpu]
"""

from __future__ import annotations

import argparse
import random
from pathlib import Path

from measuring import spread

from ferrule import runtime


def seconds(model: runtime.Model, prompt: int, decode: int) -> tuple[float, float]:
    ids = random.choices(range(model.info.vocabulary), k=prompt)
    stats = model.generate(ids, max_tokens=decode + 1, ignore_eos=True).stats
    return stats.prompt_seconds, stats.decode_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--decode", type=int, default=32)
    args = parser.parse_args()

    print("| Model | Prefill | Decode |\n|---|---|---|")
    for path in args.models:
        options = {"threads": args.threads, "strict": True, "prefix_cache": False}
        with (
            runtime.load(path, args.backend, **options) as usual,
            runtime.load(path, args.backend, deterministic=True, **options) as exact,
        ):
            times: dict[runtime.Model, list[tuple[float, float]]] = {usual: [], exact: []}
            for turn in range(1 + args.rounds):
                for model in (usual, exact)[:: 1 if turn % 2 else -1]:
                    times[model].append(seconds(model, args.prompt, args.decode))
        rounds = [*zip(times[usual], times[exact], strict=True)][1:]  # The first warms up.
        cells = (spread([a[phase] / b[phase] for a, b in rounds], 2) for phase in (0, 1))
        print(f"| {path.stem} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
