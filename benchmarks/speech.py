"""How fast pocket-tts speaks, beside transformers in float32 on the same threads.

    python -m benchmarks.speech [--threads 2] [--types BF16 Q8_0]

The weights are random, at the sizes of the 6-layer releases. A frame's cost does not depend on
them. transformers takes no voice and does not stream, both of which only favour it.
"""

import argparse
import contextlib
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.measuring import spread
from ferrule import runtime
from tests.speech.agreement import TEXT
from tests.speech.files import write_files
from tests.speech.oracle import RATE, oracle, recording

VOICE = runtime.Sound(recording(10), RATE)
PEER = "transformers"


def pace(speak: Callable[[], float]) -> float:
    """The seconds of sound that a second of work gives."""
    start = time.perf_counter()
    return speak() / (time.perf_counter() - start)


def first_frame(model: runtime.Model, voice: runtime.Sound) -> float:
    start = time.perf_counter()
    next(model.speak(TEXT, voice=voice, stream=True))
    return 1e3 * (time.perf_counter() - start)


def spoken(model: runtime.Model) -> float:
    return model.speak(TEXT, voice=VOICE).seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--types", nargs="+", default=["BF16", "Q8_0"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    endless = oracle(end_bias=-100, real=True)  # So that every run has as many frames.
    paces, kept, new = (defaultdict(list) for _ in range(3))
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as held:
        models = {}
        for kind in args.types:
            path, _ = write_files(Path(scratch, kind), endless, matrices=kind)
            model = held.enter_context(runtime.load(path, args.backend, threads=args.threads))
            models[kind] = model
            first_frame(model, VOICE)
        for round in range(args.rounds):
            paces[PEER].append(pace(lambda: len(endless.speak([TEXT])) / RATE))
            for kind, model in models.items():
                paces[kind].append(pace(partial(spoken, model)))
                kept[kind].append(first_frame(model, VOICE))
                unheard = runtime.Sound(VOICE.samples * 0.9 ** (round + 1), RATE)
                new[kind].append(first_frame(model, unheard))
    print("| Weights | Times real time | Ratio | First frame, ms | With a new voice of 10 s |")
    print(f"|---|---|---|---|---|\n| {PEER}, F32 | {spread(paces[PEER], 1)} | 1 | | |")
    for kind in args.types:
        ratios = [ours / theirs for ours, theirs in zip(paces[kind], paces[PEER], strict=True)]
        times = f"{spread(kept[kind], 0)} | {spread(new[kind], 0)}"
        print(f"| {kind} | {spread(paces[kind], 1)} | {spread(ratios, 2)} | {times} |")


if __name__ == "__main__":
    main()
