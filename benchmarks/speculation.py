"""What drafters gain and cost, against plain decoding.

    python benchmarks/speculation.py MODEL.gguf --draft SMALL.gguf

To copy, the model is asked to repeat a passage, greedily. To invent, it writes a story with the
default sampling. The EAGLE3 and DFlash heads have random weights, as has the second draft model,
so they cost what trained ones do and are always wrong.

A few percent is less than a machine drifts in a minute. So every setup has its own copy of the
model, and they take turns within a reply, 8 tokens at a time. Each round loads them anew, so they
know nothing of earlier replies. The rates are of a reply's tokens after the first.
"""

from __future__ import annotations

import argparse
import contextlib
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import heads
import numpy as np
from measuring import cpu_name, spread

from ferrule import runtime

PASSAGE = (
    "The lighthouse at Karrow Point was finished in the autumn of a wet year, three seasons late. "
    "Its stone came by barge from a quarry up the river, and each block was numbered before it "
    "left, so that the masons could set it without cutting. The first keeper had been a clock "
    "maker. He disliked the sea, but he loved the brass gears that turned the lens, and he kept "
    "a notebook of every sound they made. In forty winters the lamp went dark only twice: once "
    "when a flock of geese broke the glass, and once when the oil boat ran aground within sight of "
    "the landing. His daughter took over the work, and later taught it to two nephews, neither of "
    "whom stayed. Today a small electric beacon stands on the gallery, and the old lens sits in "
    "the town library, where children use it to make rainbows on the ceiling."
)
TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "copy": (f"Repeat this text exactly, word for word:\n\n{PASSAGE}", {"temperature": 0}),
    "invent": ("Write a long story about a cartographer who gets lost.", {}),
}
_TURN = 8
_REST_SECONDS = 0.003
"""Until the last model's threads have gone to sleep."""


def scrambled(source: Path, path: Path) -> Path:
    """The same model with the rows of its embeddings out of order."""
    path.write_bytes(source.read_bytes())
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if tensor.name == "token_embd.weight":
            tensor.data[:] = np.random.default_rng(0).permutation(np.array(tensor.data))
    return path


def play(
    args: argparse.Namespace, task: str, setups: Mapping[str, dict[str, Any]], seed: int
) -> dict[str, runtime.Result]:
    content, options = TASKS[task]
    options = {**options, "max_tokens": args.tokens, "ignore_eos": True, "seed": seed}
    with contextlib.ExitStack() as stack:
        streams, counts, results = {}, dict.fromkeys(setups, 0), {}
        for name, setup in setups.items():
            model = runtime.load(args.model, "cpu", threads=args.threads, strict=True, **setup)
            stack.enter_context(model).generate([1] * 20, max_tokens=2)
            streams[name] = model.chat(
                [{"role": "user", "content": content}], stream=True, **options
            )
        while behind := [name for name in setups if name not in results]:
            goal = counts[name := min(behind, key=counts.__getitem__)] + _TURN
            time.sleep(_REST_SECONDS)
            while counts[name] < goal and name not in results:
                piece = next(streams[name])
                counts[name] += len(piece.tokens)
                if piece.result:
                    results[name] = piece.result
    assert all(result.tokens == results["plain"].tokens for result in results.values())
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--draft", required=True, type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument("--only", nargs="+", help="the setups to run")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=176)
    args = parser.parse_args()

    cpu = cpu_name()
    print(f"{cpu}, {args.threads} threads; median (range) of {args.rounds} rounds\n")
    print("| Task | Drafter | Tokens/s | Against none | Accepted |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        helpful: dict[str, dict[str, Any]] = {
            "plain": {},
            "ngram": {"speculate": "ngram"},
            "ngram-mod": {"speculate": "ngram-mod"},
            "draft": {"draft": args.draft},
        }
        useless = {"wrong draft": {"draft": scrambled(args.draft, Path(folder, "wrong.gguf"))}}
        for kind in heads.KINDS:
            heads.write(kind, args.model, path := Path(folder, f"{kind}.gguf"))
            useless[f"wrong {kind}"] = {"draft": path}
        for task in args.tasks:
            setups = helpful | useless if task == "invent" else helpful
            setups = {k: v for k, v in setups.items() if not v or k in (args.only or setups)}
            stats = defaultdict(list)
            for seed in range(args.rounds):
                for name, result in play(args, task, setups, seed).items():
                    stats[name].append(result.stats)
            for name in setups:
                pairs = [*zip(stats["plain"], stats[name], strict=True)]
                accepted = sum(own.accepted for own in stats[name])
                cells = (
                    spread([(args.tokens - 1) / own.decode_seconds for _, own in pairs], 1),
                    spread([plain.decode_seconds / own.decode_seconds for plain, own in pairs], 3),
                    f"{accepted} of {sum(x.drafted for x in stats[name])}",
                )
                print(f"| {task} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
