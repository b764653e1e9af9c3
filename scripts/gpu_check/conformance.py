"""Shares conformance cases out among processes, bare or under compute-sanitizer."""

from __future__ import annotations

import os
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from scripts.gpu_check.devices import Gpu
from scripts.gpu_check.processes import CORES, Finished, Processes
from scripts.gpu_check.report import Outcome, table, verbatim

SANITIZED = (
    r"op/(matmul|norm_matmul|norm_glu|matmul_add)/(f16|q8_0|q4_k|q6_k)-"
    r"|op/attention/((f16-f16|q8_0-q8_0|f16-q8_0|q8_0-f16|group7|window5)-|long/limit1-)"
    r"|op/(rope_write|top_k|reduce_sum|rms_norm)/|model/llama/q4_k-f16"
    r"|op/expert_(matmul|glu|sum)/(f16|q8_0|q4_k|q6_k)-|op/(route|hadamard|causal_conv|delta_net)/"
    r"|op/sink_attention/|op/attention/q4_0-q4_0-"
)
"""Every hot kernel on the benchmark's types, and the portable ones that use shared memory."""
REHEARSED = r"op/matmul/q4_k-(31x127|129x65)|op/attention/f16-f16-128x128|op/rms_norm/limit1$"

_PROCESS_BYTES = 2 << 30
_FAILURES_SHOWN = 40
_CLEAN = {
    "memcheck": r"ERROR SUMMARY: 0 errors",
    "racecheck": r"RACECHECK SUMMARY: 0 hazards displayed \(0 errors, 0 warnings\)",
}
SANITIZERS = tuple(_CLEAN)


@dataclass
class _Tally:
    results: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The outcome and the detail of each case."""
    runs: list[Finished] = field(default_factory=list)


def check(processes: Processes, gpu: Gpu, match: str, deadline: float) -> Outcome:
    tally = _run(processes, gpu, match, (), deadline)
    return _outcome(tally, [(run.problem, run.log) for run in tally.runs if run.problem])


def sanitize(processes: Processes, gpu: Gpu, tool: str, match: str, deadline: float) -> Outcome:
    toolkit = f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if not program:
        return Outcome("not run", "There is no compute-sanitizer on PATH or in the CUDA toolkit.")
    # Without --error-exitcode it exits as its program does. Ferrule checks its own calls, and the
    # bindings' search for functions that the driver lacks would count as errors.
    under = program, "--tool", tool, "--error-exitcode", "99", "--report-api-errors", "no"
    tally = _run(processes, gpu, match, (*under, "--print-limit", "10"), deadline)
    # A warning leaves the exit status alone, and so may a tool that never got to look.
    faults = [
        (run.problem or f"did not end with {tool}'s summary of no errors", run.log)
        for run in tally.runs
        if run.problem or not re.search(_CLEAN[tool], run.log)
    ]
    return _outcome(tally, faults)


def _run(
    processes: Processes, gpu: Gpu, match: str, under: Sequence[str], deadline: float
) -> _Tally:
    listing = processes.job("cases", match, deadline=deadline)
    if listing.problem:
        return _Tally(runs=[listing])
    names = listing.merged["names"]
    tally = _Tally(dict.fromkeys(names, ("not reached", "")))

    def work(left: list[str]) -> None:
        """A case that ends its process fails, and another process takes up the rest."""
        while left:
            run = processes.job("cases", gpu.id, *left, deadline=deadline, under=under)
            tally.runs.append(run)
            for record in run.records:
                died = "failed", f"Its process {run.problem or 'ended'}."
                tally.results[record["name"]] = tuple(record.get("result", died))
            if not run.records:
                return
            left = [name for name in left if tally.results[name][0] == "not reached"]

    # The references and the driver's compiler take the time, not the GPU.
    workers = max(1, min(CORES, gpu.memory // _PROCESS_BYTES, len(names)))
    with ThreadPoolExecutor(workers) as pool:
        try:
            list(pool.map(work, (names[first::workers] for first in range(workers))))
        except KeyboardInterrupt:
            processes.stop()  # Or the pool would wait for them.
            raise
    return tally


def _outcome(tally: _Tally, faults: list[tuple[str, str]]) -> Outcome:
    counts = Counter(outcome for outcome, _ in tally.results.values())
    summary = [", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())]
    summary += (f"a process {problem}" for problem in dict(faults))
    wrong = [
        (name, outcome, detail[:500])
        for name, (outcome, detail) in tally.results.items()
        if outcome in ("failed", "unsupported")
    ]
    details = [verbatim(log) for _, log in faults if log][:3]
    if wrong:
        step = -(-len(wrong) // _FAILURES_SHOWN)  # Spread out, so that one op does not fill it.
        details.insert(0, table(("Case", "Outcome", "Detail"), wrong[::step]))
        if step > 1:
            details.insert(1, verbatim(" ".join(name for name, *_ in wrong)))
    failed = faults or wrong or counts["not reached"]
    text = "; ".join(filter(None, summary))
    return Outcome("failed" if failed else "passed", f"{text}.", "\n\n".join(details))
