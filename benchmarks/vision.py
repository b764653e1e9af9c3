"""A model that sees: accuracy beside transformers, and time to first token beside llama.cpp.

    python benchmarks/vision.py accuracy FOLDER_OR_REPO PICTURE... --also MODEL.gguf MMPROJ.gguf
    python benchmarks/vision.py speed MODEL.gguf MMPROJ.gguf PICTURE --llama-server PROGRAM

accuracy: transformers describes each picture greedily, in float32. The KL divergence is of the
distributions for that reply's tokens, from the safetensors and from each pair of files.

speed: one client asks /v1/chat/completions for one token, and the wall clock times it at the
client, decoding and resizing included. Neither server keeps anything between requests. llama-server
runs with flash attention on and off, and the better median counts.
"""

from __future__ import annotations

import argparse
import base64
import contextlib
import json
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from agreement import log_softmax
from measuring import Speeds, cpu_name
from servers import FERRULE, Server, serving
from serving import compare

from ferrule import runtime
from ferrule.ir import Array
from ferrule.media.pictures import open_picture

QUESTION = {"type": "text", "text": "Describe this picture."}
_MARKUP = 4
"""Prompts may differ by this many tokens: llama.cpp writes its own line breaks between tiles."""


def conversation(part: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [part, QUESTION]}]


def references(args: argparse.Namespace) -> list[tuple[list[int], list[int], Array]]:
    """For each picture: the prompt, the reply, and the logits that each of its tokens came from."""
    import torch
    import transformers
    from PIL import Image

    torch.set_num_threads(args.threads)
    library: Any = transformers
    processor = library.AutoProcessor.from_pretrained(args.source)
    oracle = library.AutoModelForImageTextToText.from_pretrained(args.source, dtype=torch.float32)
    text = processor.apply_chat_template(
        conversation({"type": "image"}), add_generation_prompt=True
    )
    found = []
    for path in args.pictures:
        image = Image.fromarray(open_picture(path).pixels)
        inputs = processor(text=text, images=[[image]], return_tensors="pt")
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        output = oracle.generate(**inputs, max_new_tokens=args.tokens, **options)
        prompt = inputs["input_ids"][0].tolist()
        reply = output.sequences[0, len(prompt) :].tolist()
        found.append((prompt, reply, torch.cat(output.logits).numpy()))
    return found


def accuracy(args: argparse.Namespace) -> None:
    expected = references(args)
    print("| Weights | Positions | Mean KL | Largest KL | Same best token |\n|---|---|---|---|---|")
    for source, mmproj in [(args.source, None), *args.also]:
        divergences, same = [], []
        with runtime.load(source, args.backend, mmproj=mmproj, threads=args.threads) as model:
            for path, (prompt, reply, logits) in zip(args.pictures, expected, strict=True):
                messages = conversation({"type": "image", "image": path})
                ours = model.chat(messages, max_tokens=0).prompt
                assert ours == prompt, f"The prompts for {path} differ."
                p = log_softmax(logits)
                q = log_softmax(model.logits(ours + reply[:-1])[-len(reply) :])
                divergences += [*(np.exp(p) * (p - q)).sum(-1)]
                same += [*(p.argmax(-1) == q.argmax(-1))]
        cells = f"{np.mean(divergences):.1e} | {max(divergences):.1e} | {np.mean(same):.1%}"
        print(f"| {Path(source).name} | {len(same)} | {cells} |", flush=True)


def first_token(server: Server, url: str, counts: set[int]) -> Speeds:
    messages = conversation({"type": "image_url", "image_url": {"url": url}})
    body = {"messages": messages, "max_tokens": 1, "temperature": 0}
    started = time.perf_counter()
    status, answer = server.call("/v1/chat/completions", body)
    seconds = time.perf_counter() - started
    assert status == 200, answer
    usage = json.loads(answer)["usage"]
    assert not usage["prompt_tokens_details"]["cached_tokens"], usage
    counts.add(usage["prompt_tokens"])
    assert max(counts) - min(counts) <= _MARKUP, f"The prompts differ in length: {counts}."
    return {"seconds to first token": seconds}


def speed(args: argparse.Namespace) -> None:
    cpu = cpu_name()
    print(f"{cpu}, {args.threads} threads; median (range) of {args.rounds} rounds\n")
    print("| Figure | Ferrule | Peer | Its figure | Ratio |\n|---|---|---|---|---|")
    encoded = base64.b64encode(args.picture.read_bytes()).decode()
    url = f"data:image/{args.picture.suffix[1:]};base64,{encoded}"
    flags = "-m", args.model, "--mmproj", args.mmproj, "-t", args.threads, "-np", 1, "-c", 4096
    commands = {"": (*FERRULE, *flags, "--prefix-cache", 0)}
    for flash in args.flash:
        own = "-fa", flash, "--no-cache-prompt", "--cache-ram", 0, "--log-disable"
        commands[f"llama-server -fa {flash}"] = (args.llama_server, *flags, *own)
    counts: set[int] = set()
    with contextlib.ExitStack() as held:
        sides = {
            name: partial(first_token, held.enter_context(serving(*command)), url, counts)
            for name, command in commands.items()
        }
        compare(args.model.name, {**sides}, args.rounds)
    print(f"\nThe prompt has {' or '.join(map(str, sorted(counts)))} tokens.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    exact, fast = commands.add_parser("accuracy"), commands.add_parser("speed")
    exact.add_argument("source")
    exact.add_argument("pictures", type=Path, nargs="+")
    exact.add_argument("--also", nargs=2, action="append", default=[], metavar=("MODEL", "MMPROJ"))
    exact.add_argument("--tokens", type=int, default=64, help="the most in a reply")
    exact.add_argument("--backend", default="cpu")
    for name in "model", "mmproj", "picture":
        fast.add_argument(name, type=Path)
    fast.add_argument("--llama-server", type=Path, required=True)
    fast.add_argument("--flash", nargs="+", choices=("on", "off"), default=("on", "off"))
    fast.add_argument("--rounds", type=int, default=5)
    for command, run in (exact, accuracy), (fast, speed):
        command.add_argument("--threads", type=int, default=2)
        command.set_defaults(run=run)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
