"""Checks each head's drafts and scores against llama.cpp's own drafters, on the same files.

python -m tests.drafters.peer_heads LLAMA_CPP_CHECKOUT

The checkout needs libllama-common, built as a shared library in build/bin.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.drafters.files import HEADS, VOCABULARY
from tests.drafters.recording import SEEDED, TOLERANCE, error, load, prompt, recorded, worst_error
from tests.drafters.targets import WITH_MTP, speculation, target

_PAIRS = [
    *((kind, "mtp") for kind in WITH_MTP),
    *(("llama", head) for head in HEADS),
    *((kind, "eagle3") for kind in ("qwen3", "gemma4_dense", "gpt_oss", "qwen3_5_text")),
    *((kind, "dflash2") for kind in ("qwen3", "gemma4_dense", "gpt_oss", "qwen3_5_text")),
]
_GELU_TOLERANCE = 1e-2
"""llama.cpp looks GELU up in a table of halves, each good to one part in a thousand."""


def build(checkout, folder):
    program, libraries = folder / "peer_draft", checkout / "build" / "bin"
    includes = [f"-I{checkout / part}" for part in ("common", "include", "ggml/include", "vendor")]
    links = [
        f"-L{libraries}",
        f"-Wl,-rpath,{libraries}",
        "-lllama-common",
        "-lllama",
        "-lggml-base",
    ]
    source = Path(__file__).with_name("peer_draft.cpp")
    subprocess.run(["c++", "-std=c++17", source, *includes, *links, "-o", program], check=True)
    return program


def peer_draft(program, kind, head, ids, length, forgotten):
    """Its tokens, and a row of scores for each."""
    family = head.partition("_")[0]
    files = target(kind).path, speculation(head).get("draft", "")
    command = [program, f"draft-{family}", *files, length, forgotten, *ids]
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    first, second = done.stdout.splitlines()
    tokens, values = [*map(int, first.split())], np.array(second.split(), float)
    if family != "dflash2":
        return tokens, values.reshape(-1, VOCABULARY)[-length:]
    # A row has k candidates, and then their scores after each candidate of the row before.
    k, before = HEADS[head].keys["selector_top_k"], 0
    rows = np.full((length, VOCABULARY), -np.inf)
    for row, token, lattice in zip(rows, tokens, values.reshape(length + 1, -1)[1:], strict=True):
        candidates = lattice[:k].astype(int)
        row[candidates] = lattice[k + before * k :][:k]
        before = candidates.tolist().index(token)
    return tokens, rows


def compare(program, kind, head, rounds, forgotten):
    """The worst error, and whether all the drafts are the same. Rows are compared until not."""
    errors, same = [], True
    for ours in rounds:
        tokens, rows = peer_draft(program, kind, head, ours.ids, len(ours.tokens), forgotten)
        agreed = [a == b for a, b in zip(tokens, ours.tokens, strict=True)]
        count = [*agreed, False].index(False) + 1
        errors.append(error(ours.rows[:count], rows[:count]))
        same &= all(agreed)
    return max(errors), same


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("checkout", type=Path)
    checkout, passed = parser.parse_args().checkout.resolve(), True
    with tempfile.TemporaryDirectory() as scratch:
        program = build(checkout, Path(scratch))
        print(f"{'worst error / spread':34} reference llama.cpp  same drafts")
        for kind, head in _PAIRS:
            with load(kind, head, prefill_chunk=20) as model, recorded() as rounds:
                model.generate(prompt(29), max_tokens=7, **SEEDED)
            # llama.cpp gives an MTP head one more position, for the first token and a zero state.
            worst, same = compare(program, kind, head, rounds, forgotten=int(head == "mtp"))
            line = f"{kind:18}{head:16} {worst_error(rounds, kind, head):9.1e} {worst:9.1e}  {same}"
            if head == "mtp":
                line += f" ({compare(program, kind, head, rounds, 0)[0]:.1e} with that position)"
            print(line, flush=True)
            gelu = "gelu" in head or "gemma" in kind
            passed &= same and worst < (_GELU_TOLERANCE if gelu else TOLERANCE)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
