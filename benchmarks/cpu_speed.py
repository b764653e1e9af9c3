"""Prefill and decode speed on the CPU, beside llama.cpp and ik_llama.cpp at their best settings.

    python benchmarks/cpu_speed.py --llama-cpp CHECKOUT --ik CHECKOUT MODEL.gguf...
    python benchmarks/cpu_speed.py ... --depth 0 4096 --cache f16 q8_0

A checkout has shared libraries under `build`. With no peer, Ferrule is timed alone.

All runtimes stay loaded and take turns, and each round gives one ratio, against the peer with the
better median. Ferrule's time includes sampling, detokenizing and its Python loop. A peer's is that
of its llama-bench, which only evaluates. A short trial first picks each peer's settings for each
phase; its rates go to standard error. A model's later tables try only flash attention again.

Each runtime fills its cache once, and is trimmed back to the depth after each timing. To save
time, a peer computes only --computed tokens of it, and the rest are copies of those.

With an empty cache, decode is also given as a share of its ceiling: the memory's read rate, which
is measured in each round, over the bytes of weights that a step reads.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

from contest import peers, trial
from contest.job import ContestError, Job
from contest.ours import Ferrule
from contest.rounds import OURS, Outcome, play
from measuring import cpu_name, header, mean, row, spread

from ferrule import FerruleError
from ferrule.cli import ceilings
from ferrule.engine.footprint import footprint
from ferrule.engine.options import KV_TYPES, LoadOptions
from ferrule.weights import open_checkpoint

Chosen = dict[str, dict[str, peers.Settings]]
"""By peer, then by phase."""


def read_rate(program: Path | None, threads: int) -> float:
    if not program:
        return ceilings.of_device("cpu", threads).read_rate
    command = [program.resolve(), "1024", str(threads), "8", "1"]
    return 1e9 * float(subprocess.run(command, check=True, capture_output=True).stdout.split()[0])


def contest(
    job: Job, rivals: list[peers.Peer], earlier: Chosen | None, args: argparse.Namespace
) -> tuple[dict[str, Outcome], Chosen]:
    print(f"{job.model.stem}, depth {job.depth}, {job.cache} cache", file=sys.stderr)
    checkpoint = open_checkpoint(job.model)
    weights = footprint(checkpoint, LoadOptions()).weights_per_token
    idle = set() if any("_exps." in name for name in checkpoint.tensors) else peers.FOR_EXPERTS

    def ceiling() -> float:
        return read_rate(args.bandwidth, job.threads) / weights

    with contextlib.ExitStack() as stack:
        entered = {}
        for peer in rivals:
            usual = peers.USUAL[peer.name]
            starts = earlier[peer.name] if earlier else dict.fromkeys(job.tokens, usual)
            flags = ["-fa"] if earlier else [flag for flag in usual if flag not in idle]
            entered[peer.name] = trial.best(peer, job, starts, flags, args.trial, stack)
        ours = stack.enter_context(contextlib.closing(Ferrule(job)))
        outcomes = {}
        for phase, tokens in job.tokens.items():
            runners = {OURS: ours} | {name: best[phase] for name, best in entered.items()}
            limit = ceiling if phase == "decode" and not job.depth else None
            outcomes[phase] = play(runners, phase, tokens, args.rounds, args.drop, limit)
    return outcomes, {
        name: {phase: process.settings for phase, process in best.items()}
        for name, best in entered.items()
    }


def show_speeds(model: str, phase: str, outcome: Outcome, chosen: Chosen) -> None:
    cells = [model, phase, spread(outcome.rates[OURS], 1)]
    for name, settings in chosen.items():
        rates = outcome.rates[name]
        dropped = len(rates) < len(outcome.rates[OURS])
        cells.append(f"{rates[0]:.1f} (one round)" if dropped else spread(rates, 1))
        cells.append(f"`{peers.spelled(settings[phase])}`")
    row(*cells, *([spread(outcome.ratios, 2)] if chosen else []))


def show_shares(outcomes: dict[str, Outcome], names: list[str]) -> None:
    header("Model", "Decode ceiling, tokens/s", *(f"{name}, % of it" for name in names))
    for model, outcome in outcomes.items():
        shares = (spread([100 * share for share in outcome.shares(name)], 0) for name in names)
        row(model, spread(outcome.ceilings, 1), *shares)
    means = (mean(outcome.shares(name) for outcome in outcomes.values()) for name in names)
    row("Geometric mean", "", *(f"{100 * share:.0f}" for share in means))


def table(
    depth: int,
    cache: str,
    rivals: list[peers.Peer],
    first: dict[Path, Chosen],
    args: argparse.Namespace,
) -> None:
    """`first` has the settings that each model's first table chose, and gains them if not."""
    decode = (32 if depth else 128) if args.decode is None else args.decode
    tokens = {phase: n for phase, n in (("prefill", args.prompt), ("decode", decode)) if n}
    lengths = " and ".join(f"{phase} of {count}" for phase, count in tokens.items())
    print(f"\nDepth {depth:,}, {cache} cache: {lengths}")
    columns = [column for peer in rivals for column in (peer.name, "Its settings")]
    header("Model", "Phase", OURS, *columns, *(["Ratio"] if rivals else []))
    results: dict[str, dict[str, Outcome]] = {phase: {} for phase in tokens}
    for model in args.models:
        job = Job(model, args.threads, tokens, depth, cache, args.computed)
        outcomes, chosen = contest(job, rivals, first.get(model), args)
        first.setdefault(model, chosen)
        for phase, outcome in outcomes.items():
            results[phase][model.stem] = outcome
            show_speeds(model.stem, phase, outcome, chosen)
    for phase, outcomes in results.items() if rivals else ():
        ratio = mean(outcome.ratios for outcome in outcomes.values())
        row("Geometric mean", phase, "", *[""] * len(columns), f"{ratio:.2f}")
    if decode and not depth:
        show_shares(results["decode"], [OURS, *(peer.name for peer in rivals)])


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="+", type=Path)
    add("--llama-cpp", type=Path, metavar="CHECKOUT")
    add("--ik", type=Path, metavar="CHECKOUT")
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=5)
    add("--prompt", type=int, default=512, help="0 leaves prefill out")
    add("--decode", type=int, help="128, or 32 at a depth; 0 leaves decode out")
    add("--depth", type=int, nargs="+", default=[0], help="a table for each")
    add(
        "--cache",
        nargs="+",
        choices=KV_TYPES,
        default=["f16"],
        help="a table for each; beside other depths, depth 0 takes only the first",
    )
    add("--computed", type=int, default=Job.computed, help="tokens of a peer's cache")
    add("--trial", type=float, default=1, help="seconds for each setting; 0 tries none")
    add("--drop", type=float, default=0.6, help="a peer under this share of the other runs once")
    add(
        "--bandwidth",
        type=Path,
        metavar="PROGRAM",
        help="`PROGRAM MiB THREADS STREAMS HUGE` prints `N GB/s`; by default, Ferrule measures it",
    )
    args = parser.parse_args()
    if min(args.threads, args.rounds, args.computed) < 1:
        parser.error("--threads, --rounds and --computed must be 1 or more")
    if min(args.prompt, args.decode or 0, *args.depth) < 0 or args.prompt == args.decode == 0:
        parser.error("no length can be negative, and --prompt or --decode must be above 0")
    if not 0 <= args.drop <= 1:
        parser.error("--drop must be from 0 to 1")
    for path in filter(None, [*args.models, args.bandwidth]):
        if not path.is_file():
            parser.error(f"there is no file {path}")
    return args


def main() -> None:
    args = arguments()
    name = cpu_name()
    print(f"{name}, {args.threads} threads; tokens/s, median (range) of {args.rounds} rounds")
    checkouts = {peers.LLAMA: args.llama_cpp, peers.IK: args.ik}
    with tempfile.TemporaryDirectory() as folder:
        rivals = [peers.build(name, path, Path(folder)) for name, path in checkouts.items() if path]
        show = functools.partial(table, rivals=rivals, first={}, args=args)
        for depth in args.depth:
            for cache in args.cache if depth or not any(args.depth) else args.cache[:1]:
                show(depth, cache)


if __name__ == "__main__":
    try:
        main()
    except (ContestError, FerruleError) as error:
        sys.exit(f"error: {error}")
