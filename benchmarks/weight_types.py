"""Speed of every weight type on the CPU, beside llama.cpp at its best settings.

    python benchmarks/weight_types.py --llama-cpp CHECKOUT [TYPE...]

Each model is synthetic, with every matrix of the one type, and has as many layers as make --mib of
weights, so that no cache holds them. Rates therefore compare along a row, and GB/s down a column.
One model at a time is written to a temporary folder. The method is that of cpu_speed.py.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import synthetic
from contest import peers, trial
from contest.job import ContestError, Job
from contest.ours import Ferrule
from contest.rounds import OURS, Outcome, play
from measuring import cpu_name, header, mean, row, spread

from ferrule import FerruleError
from ferrule.ir.dtypes import WEIGHT_TYPES

TYPES = [dtype.name.upper() for dtype in WEIGHT_TYPES]
LAYER = synthetic.Size(1, 2048, 5632, 32, 8, 4096, tied=True)
"""Tied, so that a step reads every byte."""


def nbytes(size: synthetic.Size, kind: str) -> int:
    return sum(dtype.nbytes(shape) for dtype, shape in synthetic.tensors(size, kind).values())


def sized(kind: str, mebibytes: int) -> synthetic.Size:
    size = LAYER
    while nbytes(size, kind) < mebibytes << 20:
        size = replace(size, layers=size.layers + 1)
    return size


def contest(job: Job, peer: peers.Peer, args: argparse.Namespace) -> dict[str, tuple[Outcome, str]]:
    """For each phase, the outcome and the peer's settings."""
    usual = peers.USUAL[peer.name]
    with contextlib.ExitStack() as stack:
        best = trial.best(peer, job, dict.fromkeys(job.tokens, usual), usual, args.trial, stack)
        ours = stack.enter_context(contextlib.closing(Ferrule(job)))
        return {
            phase: (
                play({OURS: ours, peer.name: best[phase]}, phase, tokens, args.rounds),
                peers.spelled(best[phase].settings),
            )
            for phase, tokens in job.tokens.items()
        }


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("types", nargs="*", type=str.upper, help=f"by default, all: {' '.join(TYPES)}")
    add("--llama-cpp", required=True, type=Path, metavar="CHECKOUT")
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=5)
    add("--decode", type=int, default=16)
    add("--prompt", type=int, default=0, help="also time a prefill of this many tokens")
    add("--mib", type=int, default=192)
    add("--trial", type=float, default=0.3, help="seconds for each setting; 0 tries none")
    args = parser.parse_args()
    if unknown := [kind for kind in args.types if kind not in TYPES]:
        parser.error(f"{unknown[0]} is not one of {' '.join(TYPES)}")
    if min(args.threads, args.rounds, args.decode, args.prompt + 1) < 1:
        parser.error("--threads, --rounds and --decode must be 1 or more, and --prompt 0 or more")
    return args


def main() -> None:
    args = arguments()
    tokens = {phase: n for phase, n in (("decode", args.decode), ("prefill", args.prompt)) if n}
    name = cpu_name()
    print(f"{name}, {args.threads} threads; tokens/s, median (range) of {args.rounds} rounds")
    ratios: dict[str, list[list[float]]] = {phase: [] for phase in tokens}
    with tempfile.TemporaryDirectory() as folder:
        peer = peers.build(peers.LLAMA, args.llama_cpp, Path(folder))
        columns = [
            column
            for phase, count in tokens.items()
            for column in (f"{OURS}, {phase} {count}", peer.name, "Its settings", "Ratio")
        ]
        header("Type", "Layers", f"{OURS}'s decode, GB/s", *columns)
        for kind in args.types or TYPES:
            size, path = sized(kind, args.mib), Path(folder, "model.gguf")
            synthetic.write(path, size, kind)
            results = contest(Job(path, args.threads, tokens), peer, args)
            path.unlink()
            read = nbytes(size, kind) * statistics.median(results["decode"][0].rates[OURS])
            cells = [kind, str(size.layers), f"{read / 1e9:.1f}"]
            for phase, (outcome, settings) in results.items():
                ratios[phase].append(outcome.ratios)
                cells += [spread(outcome.rates[name], 1) for name in (OURS, peer.name)]
                cells += [f"`{settings}`", spread(outcome.ratios, 2)]
            row(*cells)
    means = [cell for each in ratios.values() for cell in ("", "", "", f"{mean(each):.2f}")]
    row("Geometric mean", "", "", *means)


if __name__ == "__main__":
    try:
        main()
    except (ContestError, FerruleError) as error:
        sys.exit(f"error: {error}")
