"""Finds the device that each GPU backend is to be checked on."""

from __future__ import annotations

import shutil
import time
from dataclasses import dataclass

from scripts.gpu_check.processes import Processes
from scripts.gpu_check.report import Outcome, table, verbatim


@dataclass(frozen=True)
class Gpu:
    id: str
    name: str
    memory: int

    @property
    def backend(self) -> str:
        return self.id.partition(":")[0]

    @property
    def product(self) -> str:
        """A backend follows the driver's name for it with its own notes, in brackets."""
        return self.name.rpartition(" (")[0] or self.name


def survey(processes: Processes, rehearsal: bool, deadline: float) -> tuple[list[Gpu], Outcome]:
    """Each backend is asked in a process of its own, so that one bad driver hides no other."""
    listing = processes.job("devices", deadline=deadline)
    if listing.problem:
        return [], Outcome("failed", f"Ferrule {listing.problem}.", verbatim(listing.log))
    backends, gpus, rows, faults, logs = listing.merged["backends"], [], [], [], []
    for at, backend in enumerate(backends):
        now = time.monotonic()
        done = processes.job(
            "devices", backend, deadline=now + (deadline - now) / (len(backends) - at)
        )
        if done.problem:
            faults.append(f"Listing {backend}'s devices {done.problem}.")
            logs.append(verbatim(done.log))
            continue
        found, unavailable = done.merged["devices"], done.merged["unavailable"]
        usable = [x for x in found if not x["host"] and (rehearsal or not x["software"])]
        best = sorted(usable, key=lambda x: (x["software"], -x["priority"]))[:1]
        gpus += [Gpu(x["id"], x["name"], x["memory"]) for x in best]
        for x in found:
            kind = "software" if x["software"] else "host" if x["host"] else "GPU"
            rows.append((x["id"], kind, "yes" if x in best else "no", x["name"]))
        rows += [(subject, "unavailable", "no", why) for subject, why in unavailable.items()]
        faults += [f"{subject} does not open." for subject in unavailable if ":" in subject]
        if backend == "cuda" and not found and shutil.which("nvidia-smi"):
            faults.append("There is an NVIDIA driver, but CUDA is unavailable.")
    if not gpus:
        faults.append("There is no GPU." + " --rehearse admits software devices." * (not rehearsal))
    summary = " ".join([*(f"{gpu.id} is {gpu.name}." for gpu in gpus), *faults])
    details = "\n\n".join([table(("Device", "Kind", "Checked", "Name or cause"), rows), *logs])
    return gpus, Outcome("failed" if faults else "passed", summary, details)


def drivers(processes: Processes, deadline: float) -> str:
    """Memory in use shows whether something else shares the GPU."""
    query = "--query-gpu=name,driver_version,memory.total,memory.used,power.limit"
    done = processes.run("nvidia-smi", query, "--format=csv", deadline=deadline)
    if done.problem:
        return "unknown, as nvidia-smi is missing or failed"
    names, *gpus = (line.split(", ") for line in done.log.splitlines())
    return "; ".join(", ".join(map(" ".join, zip(names, gpu, strict=False))) for gpu in gpus)
