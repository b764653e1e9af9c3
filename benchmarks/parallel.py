"""Tensor parallelism on this machine's CPU, as ratios to one device with all the threads.

    python benchmarks/parallel.py MODEL.gguf...

It times as speed.py does: one device, members in one process and MPI ranks take turns, each in a
fresh process after a warm-up. Then it counts what one member sends in a step, and works out
over which links a second member would pay.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

from measuring import Speeds, cpu_name, in_turns, spread
from speed import ferrule_speeds

from ferrule import runtime
from ferrule_meta.threads import _Link

ONE, MEMBERS, RANKS = "one device", "members", "MPI ranks"

EXCHANGE = 60e-6
"""Ferrule's own seconds for one, between threads: the 1.7B's step less its kernels, over 49."""
LINKS = {
    "PCIe 4.0 x16 through the host, or InfiniBand": (20e-6, 12e9),
    "10 Gb Ethernet": (30e-6, 1.2e9),
    "PCIe 3.0 x1 through the host": (20e-6, 0.4e9),
    "1 Gb Ethernet": (100e-6, 0.117e9),
    "Wi-Fi": (2e-3, 0.04e9),
}
"""Typical latencies in seconds and rates in bytes a second. They are assumed, not measured."""


def speeds(setup: str, path: Path, args: argparse.Namespace) -> Speeds:
    launcher = [Path(sys.executable).with_name("mpiexec"), "-n", args.members] * (setup == RANKS)
    flags = [f"--{name}={getattr(args, name)}" for name in ("members", "prompt", "decode")]
    command = [*launcher, sys.executable, __file__, path, *flags, "--only", setup]
    done = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, input=b"")
    return dict(json.loads(done.stdout))


def messages(path: Path, members: int, tokens: int) -> list[int]:
    """The sizes of what the last member sends to the first in one step."""
    watched = mock.patch.object(_Link, "send", autospec=True, side_effect=_Link.send)
    with runtime.load(path, "meta", devices=["cpu"] * members) as model, watched as send:
        model.generate([1] * tokens, max_tokens=1)
    calls = [call.args for call in send.call_args_list]
    last = [part for link, to, _, part in calls if link._inbox is link._inboxes[-1] and to == 0]
    return [part.nbytes for part in last]


def show_messages(path: Path, members: int) -> None:
    steps = {tokens: messages(path, members, tokens) for tokens in (1, 512)}
    print(f"\n| Tokens in a step of {path.stem} | Messages to one other member | Bytes |")
    print("|---|---|---|")
    for tokens, sizes in steps.items():
        counted = ", ".join(f"{count} of {size:,}" for size, count in Counter(sizes).most_common())
        print(f"| {tokens} | {counted} | {sum(sizes):,} |")
    print("\n| Link | Latency, µs | GB/s | Pays below, decode tokens/s | Prefill tokens/s |")
    print("|---|---|---|---|---|")
    for name, (latency, rate) in LINKS.items():
        limits = [
            tokens / (2 * (len(sizes) * (EXCHANGE + latency) + sum(sizes) / rate))
            for tokens, sizes in steps.items()
        ]
        cells = name, f"{latency * 1e6:,.0f}", f"{rate / 1e9:g}", *(f"{x:,.0f}" for x in limits)
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--members", type=int, default=2, help="each has one thread")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--decode", type=int, default=128)
    parser.add_argument("--only", help=argparse.SUPPRESS)
    args = parser.parse_args()

    if args.only:
        options = {} if args.only == ONE else {"devices": ["cpu"] * args.members}
        job = args.models[0], args.members, args.prompt, args.decode
        print(json.dumps(ferrule_speeds("meta" if options else "cpu", *job, **options)))
        return
    name = cpu_name()
    print(f"{name}, {args.members} threads in all; median (range) of {args.rounds} rounds\n")
    print("| Model | On | Prefill, tokens/s | Ratio | Decode, tokens/s | Ratio |")
    print("|---|---|---|---|---|---|")
    for path in args.models:
        samples = in_turns(
            (MEMBERS, ONE, RANKS), lambda setup, path=path: speeds(setup, path, args), args.rounds
        )
        for setup in (ONE, MEMBERS, RANKS):
            cells = [path.stem, setup]
            for phase in ("prefill", "decode"):
                own, base = ([sample[phase] for sample in samples[x]] for x in (setup, ONE))
                cells += spread(own, 1), spread([a / b for a, b in zip(own, base, strict=True)], 2)
            print(f"| {' | '.join(cells)} |", flush=True)
    for path in args.models:
        show_messages(path, args.members)


if __name__ == "__main__":
    main()
