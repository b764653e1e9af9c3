"""The server under ten times the requests that it can answer.

    python benchmarks/soak.py MODEL.gguf

Capacity is the best rate of answers to clients that each wait for one before they send the next. It
is measured before the flood and after it, and the mean counts. In a flood, requests arrive at
random times whatever the server does, and a tenth of the clients leave early. A shorter flood comes
first, to warm the memory. Another process asks for /health twenty times a second.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
from measuring import cpu_name
from servers import FERRULE, Server, serving

WORDS = "the a river stone green slowly seven under bright walks paper because window".split()  # noqa: SIM905
SYSTEM = "You are a patient assistant in a small library. Answer in a few plain words. " * 4
SCHEMA = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}


@dataclass(frozen=True)
class Job:
    path: str
    body: dict[str, Any]
    patience: float | None = None
    """The seconds after which its client leaves."""


def job(draw: random.Random, leaves: bool = False) -> Job:
    text = " ".join(draw.choices(WORDS, k=draw.choice([4, 8, 16, 32, 96])))
    user = {"role": "user", "content": text}
    options = {"max_tokens": draw.choice([4, 8, 16, 32]), "stream": draw.random() < 0.5}
    path, body = draw.choice(
        [
            ("/v1/chat/completions", {"messages": [{"role": "system", "content": SYSTEM}, user]}),
            ("/v1/chat/completions", {"messages": [user], "json_schema": SCHEMA}),
            ("/v1/messages", {"system": SYSTEM, "messages": [user]}),
            ("/v1/responses", {"input": text}),
            ("/v1/completions", {"prompt": text, "logprobs": 2}),
            ("/completion", {"prompt": text, "repeat_penalty": 1.1}),
            ("/v1/embeddings", {"input": text}),
        ]
    )
    return Job(path, body | options, draw.uniform(0.1, 20) if leaves else None)


def send(server: Server, job: Job) -> int | str:
    """Gives the status, or what else became of it."""
    deadline = job.patience and time.monotonic() + job.patience
    with server.sending(job.path, job.body) as connection:
        socket, data = connection.sock, b""
        try:
            socket.settimeout(job.patience)
            response = connection.getresponse()
            while part := response.read1():
                data += part
                if deadline:
                    socket.settimeout(max(deadline - time.monotonic(), 1e-3))
        except TimeoutError:
            return "left"
    return "failed in a stream" if b'data: {"type": "error"' in data else response.status


def capacity(server: Server, draw: random.Random, count: int) -> float:
    rates = []
    for clients in 8, 32:
        with ThreadPoolExecutor(clients) as pool:
            started = time.perf_counter()
            statuses = {*pool.map(send, [server] * count, [job(draw) for _ in range(count)])}
        rates.append(count / (time.perf_counter() - started))
        assert statuses == {200}, statuses
    return max(rates)


def flood(server: Server, draw: random.Random, count: int, rate: float) -> tuple[Counter, float]:
    """Gives the outcomes, and the seconds until the last."""
    jobs, sent = [job(draw, leaves=index % 10 == 0) for index in range(count)], []
    with ThreadPoolExecutor(count) as pool:
        due = started = time.perf_counter()
        for each in jobs:
            due += draw.expovariate(rate)
            time.sleep(max(due - time.perf_counter(), 0))
            sent.append(pool.submit(send, server, each))
        print(f"Sent {count:,} requests at {count / (time.perf_counter() - started):.1f} a second.")
    return Counter(future.result() for future in sent), time.perf_counter() - started


def watch(server: Server, pipe: Connection) -> None:
    seconds = []
    while not pipe.poll(0.05):
        started = time.perf_counter()
        assert server.call("/health")[0] == 200
        seconds.append(time.perf_counter() - started)
    pipe.send(sorted(seconds))


def at_rest(server: Server) -> tuple[int, float]:
    """Gives the resident bytes, and those of cache pages that are neither free nor a prefix."""
    time.sleep(1)
    gauges = dict(re.findall(r"^\w+:(\w+) (.*)", server.call("/metrics")[1].decode(), re.M))
    assert float(gauges["requests_processing"]) == float(gauges["requests_deferred"]) == 0
    lost = float(gauges["cache_held_bytes"]) - float(gauges["cache_kept_bytes"])
    return psutil.Process(server.pid).memory_info().rss, lost


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    draw, (ours, theirs) = random.Random(args.seed), multiprocessing.Pipe()
    print(cpu_name(), f"{args.threads} threads")
    flags = "-m", args.model, "-t", args.threads, "-c", 2048
    with serving(*FERRULE, *flags) as server, contextlib.closing(ours):
        flood(server, draw, args.requests // 5, 10 * capacity(server, draw, 32))
        before = capacity(server, draw, args.requests // 25)
        warm, _ = at_rest(server)
        multiprocessing.Process(target=watch, args=(server, theirs), daemon=True).start()
        outcomes, seconds = flood(server, draw, args.requests, 10 * before)
        ours.send(None)
        health, (memory, lost) = ours.recv(), at_rest(server)
        after = capacity(server, draw, args.requests // 25)
    rate = outcomes[200] / seconds
    print(f"Capacity: {before:.2f} answers a second before, and {after:.2f} after")
    print(f"Outcomes in {seconds:.0f} s: {dict(outcomes)}")
    print(f"Answered: {rate:.2f} a second, {2 * rate / (before + after):.0%} of capacity")
    print(f"Cache neither free nor kept as a prefix: {lost:,.0f} bytes")
    print(f"Memory: {warm / 2**20:.0f} MiB warm, then {memory / warm - 1:+.1%}")
    print(f"/health: median {1e3 * health[len(health) // 2]:.1f} ms, worst {1e3 * health[-1]:.0f}")


if __name__ == "__main__":
    main()
