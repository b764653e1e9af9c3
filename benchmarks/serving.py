"""The server against `generate()` with one client, and against llama-server with several.

    python benchmarks/serving.py MODEL.gguf --llama-server PROGRAM

Each client streams one answer from /completion to a prompt of random token ids, with the default
sampling, and all start at once. The wall clock times prompt and answer together, at the client.
llama-server runs with flash attention on and off, and for each figure the better median counts.
"""

from __future__ import annotations

import argparse
import contextlib
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from measuring import Speeds, cpu_name, in_turns, spread
from servers import FERRULE, Server, serving

from ferrule import runtime

RATE, FIRST, LAST = "tokens/s", "mean seconds to first token", "worst seconds to first token"


def prompt(args: argparse.Namespace) -> list[int]:
    return random.choices(range(1000, 10_000), k=args.prompt)


def direct(model: runtime.Model, args: argparse.Namespace) -> Speeds:
    started = time.perf_counter()
    result = model.generate(prompt(args), max_tokens=args.decode, ignore_eos=True)
    assert len(result.tokens) == args.decode
    return {RATE: (args.prompt + args.decode) / (time.perf_counter() - started)}


def served(server: Server, clients: int, args: argparse.Namespace) -> Speeds:
    options = {"n_predict": args.decode, "ignore_eos": True}
    bodies = [{"prompt": prompt(args)} | options for _ in range(clients)]
    with ThreadPoolExecutor(clients) as pool:
        started = time.perf_counter()
        firsts, ends = zip(*pool.map(server.stream, bodies), strict=True)
        seconds = time.perf_counter() - started
    assert all(end["tokens_predicted"] == args.decode for end in ends), ends
    rate = clients * (args.prompt + args.decode) / seconds
    return {RATE: rate, FIRST: statistics.mean(firsts), LAST: max(firsts)}


def compare(label: str, sides: dict[str, Callable[[], Speeds]], rounds: int) -> None:
    """The first side is Ferrule's server, and the others are its peers."""
    for run in sides.values():
        run()  # Makes the plans, and touches the memory.
    samples = in_turns(sides, lambda name: sides[name](), rounds)
    own, *peers = sides
    for figure in samples[peers[0]][0]:
        values = {name: [sample[figure] for sample in samples[name]] for name in sides}
        best, digits = (max, 1) if figure == RATE else (min, 2)
        peer = best(peers, key=lambda name: statistics.median(values[name]))
        ratios = [a / b for a, b in zip(values[own], values[peer], strict=True)]
        cells = spread(values[own], digits), peer, spread(values[peer], digits), spread(ratios, 2)
        print(f"| {label}, {figure} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-server", type=Path, help="without it, only one client is timed")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt", type=int, default=64)
    parser.add_argument("--decode", type=int, default=64)
    args = parser.parse_args()

    cpu = cpu_name()
    print(f"{cpu}, {args.threads} threads; median (range) of {args.rounds} rounds\n")
    print("| Figure | Server | Peer | Its figure | Ratio |\n|---|---|---|---|---|")
    context = 2 * (args.prompt + args.decode)
    flags = "-m", args.model, "-t", args.threads, "-np", args.clients
    with contextlib.ExitStack() as held:
        ours = held.enter_context(serving(*FERRULE, *flags, "-c", context))
        options = {"threads": args.threads, "context": context, "sequences": args.clients}
        with runtime.load(args.model, "cpu", strict=True, **options) as model:
            sides = {"": partial(served, ours, 1, args), "generate()": partial(direct, model, args)}
            compare("1 client", sides, args.rounds)
        if not args.llama_server:
            return
        sides = {"": partial(served, ours, args.clients, args)}
        for flash in "on", "off":
            own = "-c", context * args.clients, "-fa", flash, "--log-disable"
            peer = held.enter_context(serving(args.llama_server, *flags, *own))
            sides[f"llama-server -fa {flash}"] = partial(served, peer, args.clients, args)
        compare(f"{args.clients} clients", sides, args.rounds)


if __name__ == "__main__":
    main()
