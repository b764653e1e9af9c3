"""Prefill and decode speed of some devices, as ratios to the CPU backend.

    python benchmarks/backends.py --device opencl:0 --device sycl:0 MODEL.gguf...

It times as speed.py does: the devices take turns, each in a fresh process after a warm-up, and each
round gives one ratio.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from measuring import in_new_process, in_turns, spread
from speed import ferrule_speeds

from ferrule import runtime

CPU = "cpu:0"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--device", action="append", required=True, help="a device id")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--decode", type=int, default=16)
    args = parser.parse_args()

    order, names = [CPU, *args.device], {info.id: info.name for info in runtime.devices()}
    if unknown := set(order) - names.keys():
        parser.error(f"There is no device {', '.join(sorted(unknown))}. See `ferrule devices`.")
    print(*(f"{device} is {names[device]}." for device in order), sep="\n")
    print(f"Median (range) of {args.rounds} rounds\n")
    print("| Model | Device | Prefill, tokens/s | Ratio | Decode, tokens/s | Ratio |")
    print("|---|---|---|---|---|---|")
    for path in args.models:
        job = path, args.threads, args.prompt, args.decode
        samples = in_turns(
            order, lambda device, job=job: in_new_process(ferrule_speeds, device, *job), args.rounds
        )
        for device in (CPU, *args.device):
            cells = [path.stem, device]
            for phase in ("prefill", "decode"):
                own, base = ([sample[phase] for sample in samples[x]] for x in (device, CPU))
                cells += spread(own, 1), spread([a / b for a, b in zip(own, base, strict=True)], 3)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
