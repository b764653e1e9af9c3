"""Checks and times Ferrule on a real GPU, with no network, and writes one report."""

from __future__ import annotations

import argparse
import platform
import re
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from scripts.gpu_check import PACK, ROOT, CheckError, checkout, conformance, devices, pack, unpack
from scripts.gpu_check.benchmark import Benchmark
from scripts.gpu_check.devices import Gpu
from scripts.gpu_check.processes import CORES, Processes
from scripts.gpu_check.report import Outcome, Part, Report

_SECONDS = 460
"""It leaves time, within eight minutes, to end the last part and delete the last model."""
_FILE_TYPES = ("Q4_K_M", "F16", "Q8_0")
_MODELS = (
    *(("8B", kind, 30) for kind in _FILE_TYPES),
    *((size, "Q4_K_M", 8) for size in ("qwen35-0.8B", "qwen3moe-1B", "gemma4-1B")),
    *(("1B", kind, 6) for kind in _FILE_TYPES),
)
"""Each one's size, its file type, and its parts' weight in the sharing of time."""
_REHEARSED_MODELS = (
    *(("tiny", kind, 8) for kind in _FILE_TYPES),
    *((size, "Q4_K_M", 8) for size in ("qwen35-tiny", "qwen3moe-tiny", "gemma4-tiny")),
)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("report", nargs="?", type=Path, default="gpu-report.md", help="default: %(default)s")
    add("--pack", action="store_true", help=f"with a network, fill {PACK.name}/ and stop")
    add("--only", metavar="REGEX", default="", help="run the parts whose names have this")
    add("--rehearse", action="store_true", help="admit software devices; shrink models and cases")
    add("--installed", action="store_true", help="use the Ferrule in .venv, not the pack")
    add("--seconds", type=int, default=_SECONDS, help="for all the parts; default: %(default)s")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if options.pack:
            print(pack.pack(ROOT, PACK))
        else:
            verdict = _check(options)
            print(f"The check {verdict}. The report is {options.report}.")
            sys.exit(verdict != "passed")
    except (CheckError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _check(options: argparse.Namespace) -> str:
    end, path = time.monotonic() + options.seconds, options.report.resolve()
    try:
        only = re.compile(options.only)
    except re.error as error:
        raise CheckError(f"--only takes a regular expression: {error}.") from None
    if not path.parent.is_dir() or path.suffix != ".md" or path.is_dir():
        raise CheckError(f"Cannot write {path}. Name a .md file in a folder that exists.")
    report, processes = Report(path, "Rehearsal" if options.rehearse else "GPU check"), Processes()
    report.facts = {
        "Started": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        "Arguments": " ".join(sys.argv[1:]),
        "Commit": checkout.commit(ROOT) or "unknown",
        "Host": f"{platform.platform()}, {CORES} cores, Python {platform.python_version()}",
        "Driver": devices.drivers(processes, time.monotonic() + 10),
    }
    if options.rehearse:
        report.facts["Speeds"] = "Withheld: a rehearsal says nothing of any GPU's speed."
    # Parts already use every core, and BLAS's idle threads spin.
    processes.environment |= {"OPENBLAS_NUM_THREADS": "1", "PYTHONFAULTHANDLER": "1"}
    gpus: list[Gpu] = []

    def survey(deadline: float) -> Outcome:
        gpus[:], outcome = devices.survey(processes, options.rehearse, deadline)
        return outcome

    with tempfile.TemporaryDirectory(prefix="gpu-check-") as temporary:
        folder = Path(temporary)
        try:
            unpack.register_opencl(folder, processes)
            first = [] if options.installed else _install(folder, processes, report)
            now = time.monotonic()
            report.run([*first, Part("devices", 20, survey)], now + (end - now) / 2)
            benchmark = Benchmark(processes, folder / "model", options.rehearse)
            parts = [*_correctness(processes, gpus, options.rehearse, only)]
            parts += _speed(benchmark, gpus, only)
            if gpus and not parts:
                raise CheckError(
                    f"No part's name has {options.only!r}. One is {gpus[0].id} 8B F16."
                )
            report.run(parts, end)
        finally:
            processes.stop()
    report.finished = True
    report.save()
    return report.verdict


def _install(folder: Path, processes: Processes, report: Report) -> list[Part]:
    changed = unpack.unpack(ROOT, PACK, folder, processes)
    report.facts["Packed at"] = unpack.manifest(PACK)["commit"] or "unknown"
    report.facts["Changed since"] = ", ".join(sorted(changed)) or "nothing"
    lent = unpack.lend_loaders(folder, processes, time.monotonic() + 10)
    report.facts["Loaders from the pack"] = ", ".join(lent) or "none"
    return [
        Part(f"build {backend}", 30, partial(unpack.build, processes, backend, arguments))
        for backend, arguments in unpack.stale_builds(folder, changed).items()
    ]


def _correctness(
    processes: Processes, gpus: list[Gpu], rehearsal: bool, only: re.Pattern[str]
) -> Iterator[Part]:
    every, chosen = (conformance.REHEARSED,) * 2 if rehearsal else ("", conformance.SANITIZED)
    for gpu in gpus:
        parts = [
            Part(f"{gpu.id} conformance", 60, partial(conformance.check, processes, gpu, every))
        ]
        for tool in conformance.SANITIZERS if gpu.backend == "cuda" else ():
            run = partial(conformance.sanitize, processes, gpu, tool, chosen)
            parts.append(Part(f"{gpu.id} {tool}", 30, run))
        yield from (part for part in parts if only.search(part.name))


def _speed(benchmark: Benchmark, gpus: list[Gpu], only: re.Pattern[str]) -> list[Part]:
    """A model's part brings in the writing of the model, and every measure of bandwidth."""
    parts: list[Part] = []
    for size, kind, weight in _REHEARSED_MODELS if benchmark.rehearsal else _MODELS:
        runs = [
            Part(name, weight, partial(benchmark.speed, gpu, size, kind))
            for gpu in gpus
            if only.search(name := f"{gpu.id} {size} {kind}")
        ]
        if runs:
            parts += (
                Part(f"write {size} {kind}", weight, partial(benchmark.write, size, kind)),
                *runs,
            )
    rates = [Part(f"{gpu.id} bandwidth", 10, partial(benchmark.bandwidth, gpu)) for gpu in gpus]
    return [rate for rate in rates if parts or only.search(rate.name)] + parts


if __name__ == "__main__":
    main()
