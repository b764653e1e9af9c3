"""Times a real prefill and some decode steps, and lays them out as Chrome's trace JSON."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.cli.explanation.report import Table, counted
from ferrule.engine.cache import cache_layout
from ferrule.engine.options import LoadOptions
from ferrule.engine.paged import Chunk, PagedCache, Tokens
from ferrule.engine.runner import Runner
from ferrule.ir import Array
from ferrule.nn import Encoder, Network
from ferrule.scheduler import Scheduler
from ferrule.scheduler.trace import Span, Trace

DECODE_STEPS = 8


@dataclass(frozen=True)
class Step:
    name: str
    tokens: int
    start: float
    seconds: float
    spans: Sequence[Span]


def record(network: Encoder, scheduler: Scheduler, options: LoadOptions) -> list[Step]:
    """One full chunk of prompt and then greedy decoding, as far as the context has room."""
    layout = cache_layout(network, options)
    runner = Runner(network, PagedCache(scheduler, layout))
    causal = isinstance(network, Network)
    decoded = min(DECODE_STEPS, layout.context // 2) if causal else 0
    prompt = min(layout.chunk, layout.context - decoded)

    def advance(chunks: list[Chunk]) -> dict[str, Array]:
        return runner.run(chunks, select=True) if causal else {"logits": runner.features(chunks)}

    def run() -> list[Step]:
        sequence, steps = Tokens([at % network.vocabulary for at in range(prompt)]), []
        for name, count in (("prefill", prompt), *[("decode", 1)] * decoded):
            trace = scheduler.trace = Trace()
            start = time.perf_counter()
            found = advance([Chunk(sequence, count, 1, whole=not causal)])
            steps.append(Step(name, count, start, time.perf_counter() - start, trace.spans))
            sequence.ids.append(
                int(found["ids"][0, 0] if "ids" in found else found["logits"].argmax())
            )
        runner.cache.release(sequence)
        return steps

    run()  # The first time also pays for page faults, the cache's growth and a driver's set-up.
    return run()


def chrome_trace(steps: Sequence[Step]) -> str:
    timeline = _Timeline(steps[0].start)
    for step in steps:
        timeline.add("steps", "step", step.name, step, {"tokens": step.tokens})
        for span in sorted(step.spans, key=lambda span: span.start):
            if span.node:
                details = {
                    "node": repr(span.node),
                    "result": repr(span.node.types)[1:-1].strip(","),
                }
                timeline.add(f"{span.device} kernels", "kernel", span.name, span, details)
            elif span.kind == "stage":
                timeline.add(span.device, "stage", f"run {span.name}", span, {})
            else:
                name = f"{span.kind} {span.name}"
                timeline.add(span.device, "transfer", name, span, {"bytes": span.nbytes})
    return json.dumps({"traceEvents": timeline.events, "displayTimeUnit": "ns"})


def summary(steps: Sequence[Step]) -> Table:
    """Where the time of each kind of step goes, the longest first."""
    rows = []
    for name in dict.fromkeys(step.name for step in steps):
        alike = [step for step in steps if step.name == name]
        spans = [span for step in alike for span in step.spans]
        profiled = {span.device for span in spans if span.kind == "kernel"}
        times: dict[tuple[str, str], list[float]] = {}
        for span in spans:
            if span.kind != "stage" or span.device not in profiled:
                label = span.name if span.kind == "kernel" else f"({span.kind}s)"
                times.setdefault((span.device, label), []).append(span.seconds)
        total = sum(step.seconds for step in alike)
        title = f"{name}, {counted(alike[0].tokens, 'token')}"
        for (device, label), each in sorted(times.items(), key=lambda item: -sum(item[1])):
            calls, seconds = len(each) // len(alike), sum(each) / len(alike)
            share = f"{sum(each) / total:.1%}"
            rows.append((title, device, label, str(calls), f"{seconds * 1e3:,.3f}", share))
    return Table(("step", "device", "kernel", "calls", "ms a step", "share"), rows)


class _Timeline:
    """Slices on one track may not overlap and a GPU's kernels do, so a track grows more lanes."""

    def __init__(self, origin: float) -> None:
        self.events: list[dict[str, Any]] = []
        self._origin = origin
        self._lanes: dict[str, list[int]] = {}
        self._busy_until: dict[int, int] = {}
        self._name(0, "process_name", "ferrule")

    def add(
        self, track: str, category: str, name: str, span: Span | Step, details: dict[str, Any]
    ) -> None:
        start = round((span.start - self._origin) * 1e9)
        stop = round((span.start + span.seconds - self._origin) * 1e9)
        lanes = self._lanes.setdefault(track, [])
        # One nanosecond of overlap is only rounding.
        lane = next((lane for lane in lanes if self._busy_until[lane] <= start + 1), None)
        if lane is None:
            lane = 2 + len(self._busy_until)
            lanes.append(lane)
            self._name(lane, "thread_name", track)
        start = max(start, self._busy_until.get(lane, start))
        self._busy_until[lane] = stop = max(start, stop)
        place = {"ph": "X", "pid": 1, "tid": lane, "ts": start / 1e3, "dur": (stop - start) / 1e3}
        self.events.append({"name": name, "cat": category, **place, "args": details})

    def _name(self, lane: int, what: str, name: str) -> None:
        self.events.append({"name": what, "ph": "M", "pid": 1, "tid": lane, "args": {"name": name}})
