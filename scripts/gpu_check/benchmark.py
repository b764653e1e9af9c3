"""The parts that measure: memory bandwidth, and the speed of synthetic models."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scripts.gpu_check.devices import Gpu
from scripts.gpu_check.processes import Processes
from scripts.gpu_check.report import Outcome, table, verbatim

TARGETS = {("8B", "F16"): 0.75, ("8B", "Q4_K_M"): 0.55}
"""Shares of bandwidth, set for CUDA on an H100. So a miss is reported, and fails nothing."""
TOLERANCE = 0.126
"""The conformance suite's bound for a graph with block formats, here on the error's norm."""
SENSITIVE = dict.fromkeys(("qwen35", "qwen3moe", "gemma4"), 0.5)
"""The bounds of architectures whose random weights magnify rounding. The CPU differs from itself by
up to half of this if its cache is f32, and unrelated logits differ by 1.4."""

_COPY = "the CUDA driver's device-to-device copy, counting bytes read and written"
_PRODUCT = "Ferrule's own f32 matrix-vector product"


@dataclass
class Benchmark:
    """A rehearsal takes every measurement, and reports none."""

    processes: Processes
    folder: Path
    rehearsal: bool
    _rates: dict[str, dict[str, float]] = field(default_factory=dict)
    """Bytes a second by product and method: backends on one GPU are held to the same figure."""

    def bandwidth(self, gpu: Gpu, deadline: float) -> Outcome:
        # Far larger than a cache, and slow enough to hide the cost of a launch.
        nbytes = 4 << 20 if self.rehearsal else min(4 << 30, gpu.memory // 4)
        done = self.processes.job("bandwidth", gpu.id, nbytes, deadline=deadline)
        methods = {"copy": _COPY, "product": f"{_PRODUCT} on {gpu.id}"}
        rates = {text: done.merged[key] for key, text in methods.items() if key in done.merged}
        self._rates.setdefault(gpu.product, {}).update(rates)
        said = [f"{self._figure(rate / 1e9, ',.0f')} GB/s by {how}." for how, rate in rates.items()]
        if peak := done.merged.get("peak"):
            said.append(f"Its clock and bus allow {self._figure(peak / 1e9, ',.0f')} GB/s.")
        if done.problem:
            return Outcome("failed", " ".join([f"It {done.problem}.", *said]), verbatim(done.log))
        return Outcome("passed", " ".join(said))

    def write(self, size: str, file_type: str, deadline: float) -> Outcome:
        """It takes the place of the last model, so the disk holds one at a time."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        done = self.processes.job("model", size, file_type, self._path, deadline=deadline)
        if done.problem:
            return Outcome("failed", f"It {done.problem}.", verbatim(done.log))
        return Outcome("passed", f"{self._path.stat().st_size / 1e9:.2f} GB, and the CPU's logits.")

    def speed(self, gpu: Gpu, size: str, file_type: str, deadline: float) -> Outcome:
        if not self._path.exists():
            return Outcome("not run", "The model was not written.")
        prompt, decoded, runs = (20, 2, 1) if self.rehearsal else (512, 128, 3)
        arguments = gpu.id, self._path, prompt, decoded, runs
        done = self.processes.job("speed", *arguments, deadline=deadline)
        found, faults = done.merged, [f"It {done.problem}."] if done.problem else []
        said = []
        if "decode" in found:
            target = TARGETS.get((size, file_type)) if gpu.backend == "cuda" else None
            said.append(f"Decode of {decoded}: {self._spread(found['decode'])}.")
            said.append(self._share(gpu, found["decode"][1] * found["bytes_per_token"], target))
        if "prefill" in found:
            said.append(f"Prefill of {prompt}: {self._spread(found['prefill'])}.")
        if "error" not in found:
            faults.append("Its logits were not compared with the CPU's.")
        elif found["error"] <= SENSITIVE.get(size.partition("-")[0], TOLERANCE):
            said.append(f"Logits are within {found['error']:.2g} of the CPU's.")
        else:
            faults.append(f"Wrong logits: they differ from the CPU's by {found['error']:.2g}.")
        details = [self._kernels(step, found[step]) for step in found if step.endswith(" step")]
        details += [verbatim(done.log)] if done.problem else []
        return Outcome(
            "failed" if faults else "passed", " ".join(faults + said), "\n\n".join(details)
        )

    @property
    def _path(self) -> Path:
        return self.folder / "model.gguf"

    def _share(self, gpu: Gpu, rate: float, target: float | None) -> str:
        """Of the best rate measured. Slow kernels would flatter themselves if theirs were alone."""
        said = f"Weights are read at {self._figure(rate / 1e9, ',.0f')} GB/s"
        if not (rates := self._rates.get(gpu.product)):
            return f"{said}; bandwidth was not measured."
        best = max(rates.values())
        share = f"{self._figure(rate / best, '.1%')} of {self._figure(best / 1e9, ',.0f')} GB/s"
        if _COPY not in rates:
            return f"{said}: at most {share}, as only Ferrule's kernels measured the bandwidth."
        if target and not self.rehearsal:
            met = "meets" if rate / best >= target else "misses"
            return f"{said}: {share}, which {met} the H100's target of {target:.0%}."
        return f"{said}: {share}."

    def _kernels(self, step: str, kernels: list[dict[str, Any]]) -> str:
        rows = [
            (
                *(kernel["name"], kernel["weights"], f"{kernel['calls']:g}"),
                self._figure(kernel["seconds"] / kernel["calls"] * 1e6, ",.1f"),
                self._figure(kernel["share"], ".1%"),
                self._figure(kernel["bytes"] / kernel["seconds"] / 1e9, ",.0f")
                * bool(kernel["bytes"]),
            )
            for kernel in kernels
        ]
        return table((f"Kernel, in a {step}", "Weights", "Calls", "µs each", "Share", "GB/s"), rows)

    def _spread(self, rates: list[float]) -> str:
        least, median, most = (self._figure(rate, ",.1f") for rate in rates)
        return f"{median} tokens/s ({least} to {most})"

    def _figure(self, value: float, form: str) -> str:
        return "?" if self.rehearsal else format(value, form)
