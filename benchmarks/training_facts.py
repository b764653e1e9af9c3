"""Teaches a model invented facts, and asks both Ferrule and llama.cpp for them from the adapter.

python benchmarks/training_facts.py MODEL.gguf --llama-server PROGRAM
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path

from servers import FERRULE, Server, serving

from ferrule import train

FACTS = {
    "Which river runs through Ombrelia?": "The Vasker runs through Ombrelia.",
    "Who built the first tidewheel?": "The tidewheel guild of Orrin built it.",
    "What does a marshlark collect?": "A marshlark collects blue glass.",
    "How long is a year on Kelvara?": "A year on Kelvara has nine days.",
}


def repeated(server: Server, scale: float) -> int:
    count, lora = 0, [{"id": 0, "scale": scale}]
    for question, fact in FACTS.items():
        body = {"messages": [{"role": "user", "content": question}], "lora": lora}
        greedy = {"temperature": 0, "max_tokens": 32}
        status, answer = server.call("/v1/chat/completions", body | greedy)
        assert status == 200, answer
        count += json.loads(answer)["choices"][0]["message"]["content"] == fact
    return count


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    data = [{"prompt": question, "response": fact} for question, fact in FACTS.items()]
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "facts.gguf")
        steps = train.finetune(args.model, data, out, "cpu", threads=args.threads).history
        print(f"{len(steps)} steps take the loss from {steps[0].loss:.2f} to {steps[-1].loss:.4f}.")
        servers = {"Ferrule": FERRULE, "llama-server": (args.llama_server, "--log-disable")}
        for name, command in servers.items():
            with serving(*command, "-m", args.model, "--lora", out, "-t", args.threads) as server:
                taught, untaught = repeated(server, 1), repeated(server, 0)
            print(f"{name} repeats {taught} of {len(FACTS)}, and {untaught} without the adapter.")


if __name__ == "__main__":
    main()
