"""How fast pocket-tts speaks: python -m benchmarks.speech [--threads 1 2] [--types BF16 Q8_0]

The weights are random, at the sizes of the 6-layer releases. A frame's cost does not depend on
them. The rival is transformers in f32, on the same threads.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from ferrule import runtime
from tests.speech.agreement import TEXT
from tests.speech.files import write_files
from tests.speech.oracle import RATE, oracle, recording

VOICE = recording(10)
ROUNDS = 3


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure(path: Path, backend: str, threads: int) -> str:
    voice = runtime.Sound(VOICE, RATE)
    with runtime.load(path, backend, threads=threads) as model:

        def first_frame() -> object:
            return next(model.speak(TEXT, voice=voice, stream=True))

        new, kept = seconds(first_frame), min(seconds(first_frame) for _ in range(ROUNDS))
        length = model.speak(TEXT, voice=voice).seconds
        whole = min(seconds(lambda: model.speak(TEXT, voice=voice)) for _ in range(ROUNDS))
    return (
        f"{length / whole:4.1f}x real time; first frame after {1e3 * kept:3.0f} ms, or "
        f"{1e3 * new:5,.0f} ms with a new voice of 10 s"
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--types", nargs="+", default=["BF16", "Q8_0"])
    options = parser.parse_args()
    endless = oracle(end_bias=-100, real=True)  # So that every run has as many frames.
    with tempfile.TemporaryDirectory() as scratch:
        for kind in options.types:
            path, _ = write_files(Path(scratch, kind), endless, matrices=kind)
            for threads in options.threads:
                print(f"{kind:12} {threads} threads: {measure(path, options.backend, threads)}")
    for threads in options.threads:
        torch.set_num_threads(threads)
        start = time.perf_counter()
        length = len(endless.speak([TEXT])) / RATE  # With no voice, which only favours it.
        speed = length / (time.perf_counter() - start)
        print(f"{'transformers':12} {threads} threads: {speed:4.1f}x real time")


if __name__ == "__main__":
    main()
