"""What ten times the input costs: python -m tests.release.scaling prints each ratio.

The models are tiny, so that all but the kernels shows. Their time is left out: attention's grows
with the square of a prompt, and that is the job.
"""

import contextlib
import tempfile
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np

from ferrule import runtime
from ferrule_cpu.device import CpuExecutable
from tests.models.tiny import write_llama
from tests.text.vocabularies import NORMAL, byte_metadata

_TEXT = "The quick brown fox jumps over the lazy dog. "


def load(path):
    return runtime.load(path, "cpu", threads=1, context=1 << 16, prefix_cache=True)


def tiny(folder, **options):
    return write_llama(folder / "model.gguf", **{"layers": 1, "width": 32} | options)


@contextlib.contextmanager
def prompt(folder, characters):
    with load(tiny(folder)) as model:
        numbered = (f"{turn}: " + _TEXT * (characters // len(_TEXT)) for turn in range(100))
        yield lambda: model.generate(next(numbered), max_tokens=1)


@contextlib.contextmanager
def reply(folder, tokens):
    options = {"max_tokens": tokens, "ignore_eos": True, "seed": 0, "stop": "never said"}
    with load(tiny(folder)) as model:
        yield lambda: list(model.generate("Hi", stream=True, repeat_penalty=1.1, **options))


@contextlib.contextmanager
def conversation(folder, turns):
    """One more turn of a chat whose past is in the prefix cache."""
    messages = [
        {"role": ("user", "assistant")[at % 2], "content": _TEXT} for at in range(turns + 1)
    ]
    with load(tiny(folder)) as model:
        yield lambda: model.chat(messages, max_tokens=4)


@contextlib.contextmanager
def vocabulary(folder, count):
    """From opening the file to a reply. Each token is a merge of an earlier one and a letter."""
    keys = byte_metadata(["<s>", "<|end|>"], eos_token_id=257)
    words, merges = list("abcdefghijklmnopqrstuvwxyz"), []
    for at in range(count - 258):
        first, last = words[at // 26], words[at % 26]
        words.append(first + last)
        merges.append(f"{first} {last}")
    keys["tokenizer.ggml.tokens"] += words[26:]
    keys["tokenizer.ggml.token_type"] += [NORMAL] * len(merges)
    table = np.random.default_rng(0).standard_normal((count, 32), "f4").astype("f2")
    tensors = {"token_embd.weight": table, "output.weight": None}
    path = tiny(folder, metadata=keys | {"tokenizer.ggml.merges": merges}, tensors=tensors)
    yield lambda: opened_and_asked(path)


@contextlib.contextmanager
def tensors(folder, count):
    path = tiny(folder, layers=count // 9)
    yield lambda: opened_and_asked(path)


def opened_and_asked(path):
    with runtime.load(path, "cpu", threads=1) as model:
        model.chat([{"role": "user", "content": _TEXT}], max_tokens=8, seed=0)


USUAL = {prompt: 2_000, reply: 256, conversation: 20, vocabulary: 50_000, tensors: 270}


def cost(case, size):
    """The least CPU seconds outside the kernels of three runs, and the peak of Python's memory."""
    inside, run = 0.0, CpuExecutable.run

    def timed(*arguments):
        nonlocal inside
        started = time.process_time()
        run(*arguments)
        inside += time.process_time() - started

    def seconds():
        started = time.process_time() - inside
        work()
        return time.process_time() - inside - started

    with (
        mock.patch.object(CpuExecutable, "run", timed),
        tempfile.TemporaryDirectory() as folder,
        case(Path(folder), size) as work,
    ):
        least = min(seconds() for _ in range(3))
        tracemalloc.start()
        try:
            work()
            return least, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


def growth(case):
    usual, large = (cost(case, times * USUAL[case]) for times in (1, 10))
    return large[0] / usual[0], large[1] / usual[1]


if __name__ == "__main__":
    print("| Ten times the | From | Time | Memory |\n|---|---|---|---|")
    for case, size in USUAL.items():
        print("| {} | {:,} | {:.1f} | {:.1f} |".format(case.__name__, size, *growth(case)))
