"""Compares Ferrule's token ids with the expected ones in llama.cpp's vocabulary test sets.

    python benchmarks/tokenizer_parity.py LLAMA_CPP/models

Exits with status 1 if any text differs or a required set is missing.
"""

import argparse
import sys
import time
from pathlib import Path

from ferrule.errors import FerruleError
from ferrule.text import Tokenizer
from ferrule.weights import read_metadata

REQUIRED = {"gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "gemma-4", "bert-bge"}
SEPARATOR = "\n__ggml_vocab_test__\n"


def read_cases(vocabulary: Path) -> list[tuple[str, list[int]]]:
    texts = Path(f"{vocabulary}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{vocabulary}.out").read_text().splitlines()
    return [(text, list(map(int, line.split()))) for text, line in zip(texts, lines, strict=True)]


def compare(name: str, vocabulary: Path) -> bool:
    """Prints one row of the table, and says whether every text matched."""
    try:
        metadata = read_metadata(vocabulary)
        start = time.perf_counter()
        tokenizer = Tokenizer(metadata)
    except FerruleError as error:
        print(f"{name:16} {error}")
        return False
    milliseconds = 1000 * (time.perf_counter() - start)
    cases = read_cases(vocabulary)
    equal = 0
    for text, expected in cases:
        ids = tokenizer.encode(text, add_special=False, parse_special=False)
        equal += ids == expected
        if ids != expected:
            print(f"{name}: {text!r}\n  expected {expected}\n  got      {ids}", file=sys.stderr)
    print(f"{name:16} {equal:3}/{len(cases):<3} {tokenizer.size:9,} {milliseconds:9.0f}")
    return equal == len(cases)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="llama.cpp's models folder")
    sets = {
        path.name.removeprefix("ggml-vocab-").removesuffix(".gguf.inp"): path.with_suffix("")
        for path in sorted(parser.parse_args().folder.glob("ggml-vocab-*.gguf.inp"))
    }
    print(f"{'set':16} {'equal':^7} {'tokens':>9} {'build ms':>9}")
    passed = [compare(name, path) for name, path in sets.items()]
    missing = sorted(REQUIRED - sets.keys())
    if missing:
        print(f"Missing sets: {', '.join(missing)}", file=sys.stderr)
    return 0 if all(passed) and not missing else 1


if __name__ == "__main__":
    sys.exit(main())
