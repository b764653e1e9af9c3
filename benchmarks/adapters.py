"""What adapters cost on the CPU: python benchmarks/adapters.py MODEL.gguf

One thread is timed by its CPU seconds, and the cases take turns, so other work matters little.
"""

import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from ferrule import runtime
from ferrule.weights import open_checkpoint
from ferrule.weights.adapter import write_adapter

RANK, PROMPT, REPLY, ROUNDS = 16, 128, 24, 4
QV = "attn_q", "attn_v"
ALL = *QV, "attn_k", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
CASES = {"none": [], "Q and V": [QV], "all seven": [ALL], "all seven, two adapters": [ALL, ALL]}


def random_adapter(source: str, path: Path, roles: tuple[str, ...]) -> Path:
    checkpoint, random = open_checkpoint(source), np.random.default_rng(0)
    pairs = {
        name: (
            random.normal(0, 0.02, (RANK, w.shape[1])),
            random.normal(0, 0.02, (w.shape[0], RANK)),
        )
        for name, w in checkpoint.tensors.items()
        if name.split(".")[-2] in roles and len(w.shape) == 2
    }
    write_adapter(path, checkpoint.metadata["general.architecture"], RANK, pairs)
    return path


def seconds(model: runtime.Model, prompt: int, reply: int) -> float:
    start = time.process_time()
    model.generate(list(range(prompt)), max_tokens=reply, temperature=0, ignore_eos=True)
    return time.process_time() - start


def main(source: str) -> None:
    with ExitStack() as stack:
        folder, models = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for case, adapters in CASES.items():
            lora = [random_adapter(source, folder / f"{n}.gguf", x) for n, x in enumerate(adapters)]
            model = runtime.load(
                source, "cpu", threads=1, context=256, prefix_cache=False, lora=lora
            )
            models[case] = stack.enter_context(model)
        times = [
            [(seconds(model, PROMPT, 1), seconds(model, 1, REPLY)) for model in models.values()]
            for _ in range(ROUNDS)
        ]
    rates = np.array([PROMPT, REPLY]) / np.min(times, axis=0)
    for case, (prefill, decode) in zip(CASES, rates, strict=True):
        print(f"{case:24} prefill {prefill:6.1f}  decode {decode:5.1f} tokens/s")


if __name__ == "__main__":
    main(*sys.argv[1:])
