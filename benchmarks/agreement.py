"""Mean KL divergence of a backend from the CPU backend, alone and with half the layers on the CPU.

    python benchmarks/agreement.py --backend vulkan --text FILE MODEL.gguf...

The text's first tokens are scored twice: as a prompt, and one at a time as in decoding, since the
two take different kernels. Loading is strict, so nothing falls back.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

from ferrule import runtime
from ferrule.ir import Array


def log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--backend", required=True)
    parser.add_argument("--text", required=True, type=Path)
    parser.add_argument("--length", type=int, default=128)
    args = parser.parse_args()

    print("| Model | Prefill | Decode | Half the layers, prefill | Half the layers, decode |")
    print("|---|---|---|---|---|")
    for path in args.models:
        with runtime.load(path, "cpu") as model:
            ids = model.tokenize(args.text.read_text(encoding="utf-8-sig"))[: args.length]
            expected = log_softmax(model.logits(ids))
            layers = model.info.metadata[f"{model.info.architecture}.block_count"]
        cells = [path.stem]
        for gpu_layers in (layers, layers // 2):
            for chunk in (len(ids), 1):
                options = {"gpu_layers": gpu_layers, "prefill_chunk": chunk, "strict": True}
                with runtime.load(path, args.backend, **options) as model:
                    actual = log_softmax(model.logits(ids))
                cells.append(f"{(np.exp(expected) * (expected - actual)).sum(-1).mean():.1e}")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
