"""How closely fine-tuning follows PyTorch with peft, and quantized optimizers follow float32's.

    python benchmarks/training_accuracy.py TEXT.txt MODEL.gguf... [--only PART...]

The peer runs in float32 on the same file, which transformers dequantizes. Each step takes the next
window of the text, so every loss is of unseen tokens. The optimizers run on the last model.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from trainers.ours import learner
from trainers.peer import Peer

from ferrule.text import Tokenizer
from ferrule.train.example import Example
from ferrule.train.recipe import OPTIMIZERS
from ferrule.weights import read_metadata

LR, WINDOW, CURVE_STEPS, LONG_STEPS, HELD_OUT = 5e-4, 64, 50, 300, 32


def windows(text: Path, model: Path, count: int) -> list[Example]:
    ids = np.array(Tokenizer(read_metadata(model)).encode(text.read_text(encoding="utf-8")))
    if len(ids) <= count * WINDOW:
        raise SystemExit(f"{text} needs over {count * WINDOW:,} tokens.")
    starts = np.random.default_rng(0).permutation(count) * WINDOW
    return [Example(ids[at : at + WINDOW + 1], np.ones(WINDOW + 1, bool)) for at in starts]


def beside_peer(
    model: Path, examples: Sequence[Example], threads: int, parts: Sequence[str]
) -> None:
    with learner(model, threads, micro_batch=4 * WINDOW) as ours:
        peer, fresh, random = Peer(model, threads), ours.adapter(), np.random.default_rng(0)
        if "curve" in parts:
            peer.assign(fresh)
            batches = [[example] for example in examples[:CURVE_STEPS]]
            losses = np.array([(ours.step(b, LR).loss, peer.step(b, LR)) for b in batches])
            apart, (start, end) = np.abs(losses[:, 0] / losses[:, 1] - 1), losses[[0, -1], 1]
            print(
                f"{model.stem}: over {CURVE_STEPS} steps (from {start:.2f} to {end:.2f}), "
                f"losses differ by {apart.mean():.3%} on average and {apart.max():.3%} at most"
            )
        if "gradients" in parts:
            pairs = {name: (a, random.normal(0, 0.01, b.shape)) for name, (a, b) in fresh.items()}
            for side in ours, peer:
                side.assign(pairs)
                side.step(examples[:4], 0)
            cosines = [
                (x * y).sum() / np.linalg.norm(x) / np.linalg.norm(y)
                for name, found in ours.adapter("gradients").items()
                for x, y in zip(found, peer.gradients(name), strict=True)
            ]
            print(
                f"{model.stem}: of {len(cosines)} gradients, the least cosine is "
                f"{np.min(cosines):.6f} and the median {np.median(cosines):.6f}"
            )


def optimizers(model: Path, examples: Sequence[Example], threads: int) -> None:
    for optimizer in OPTIMIZERS[:-1]:
        with learner(model, threads, optimizer=optimizer, micro_batch=4 * WINDOW) as ours:
            before = ours.loss(examples[LONG_STEPS:])
            losses = [ours.step([example], LR).loss for example in examples[:LONG_STEPS]]
            print(
                f"{optimizer}: the last 50 of {LONG_STEPS} steps have a mean loss of "
                f"{np.mean(losses[-50:]):.4f}; held out, {before:.4f} falls to "
                f"{ours.loss(examples[LONG_STEPS:]):.4f}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parts = ["gradients", "curve", "optimizers"]
    parser.add_argument("text", type=Path)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    examples = windows(args.text, args.models[-1], LONG_STEPS + HELD_OUT)
    for model in args.models if args.only != ["optimizers"] else ():
        beside_peer(model, examples, args.threads, args.only)
    if "optimizers" in args.only:
        optimizers(args.models[-1], examples, args.threads)


if __name__ == "__main__":
    main()
