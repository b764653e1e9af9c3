"""The peers as contestants: driver.cpp, compiled against each and spoken to over a pipe."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .job import ContestError, Job

Settings = Mapping[str, int]
"""By the flags of the peer's llama-bench, each 0 or 1."""

LLAMA, IK = "llama.cpp", "ik_llama.cpp"
USUAL: dict[str, Settings] = {
    LLAMA: {"-fa": 1, "--repack": 1},
    # Its -thp needs huge pages that root has reserved.
    IK: {"-fa": 1, "-rtr": 1, "-mqkv": 0, "-muge": 0},
}
"""Where a trial starts."""
FOR_EXPERTS = {"-muge"}
"""These change nothing in a dense model."""


@dataclass(frozen=True)
class Peer:
    name: str
    driver: Path


def build(name: str, checkout: Path, folder: Path) -> Peer:
    """`checkout` has shared libraries under `build`. The driver goes in `folder`."""
    checkout = checkout.resolve()
    libraries = [
        path
        for library in ("llama", "ggml", "ggml-base", "ggml-cpu")
        for path in (checkout / "build").rglob(f"lib{library}.so")
    ]
    if not any(path.name == "libllama.so" for path in libraries):
        raise ContestError(f"There is no libllama.so under {checkout / 'build'}. Build {name}.")
    command = [
        *(os.environ.get("CXX", "c++"), "-std=c++17", "-O1", *(["-DIK"] if name == IK else [])),
        *(f"-I{checkout / include}" for include in ("include", "ggml/include")),
        *(Path(__file__).with_name("driver.cpp"), "-o", folder / name, *libraries),
        *(f"-Wl,-rpath,{path.parent}" for path in libraries),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ContestError(f"The driver does not compile against {checkout}:\n{done.stderr}")
    return Peer(name, folder / name)


def spelled(settings: Settings) -> str:
    return " ".join(f"{flag} {value}" for flag, value in settings.items())


class Process:
    """A peer that is loaded, filled and warm. Between timings it sleeps on its pipe."""

    def __init__(self, peer: Peer, job: Job, settings: Settings) -> None:
        self.settings = settings
        self._what = f"{peer.name} {spelled(settings)} on {job.model}"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        words = job.model, job.threads, job.context, job.cache, job.depth, job.computed
        self._process = subprocess.Popen(
            [peer.driver, *map(str, words), *spelled(settings).split()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
        )
        for phase, tokens in job.tokens.items():
            self.rate(phase, min(tokens, 32 if phase == "prefill" else 2))

    def rate(self, phase: str, tokens: int) -> float:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):  # Its log says why.
            self._process.stdin.write(f"{phase} {tokens}\n".encode())
        if seconds := self._process.stdout.readline():
            return tokens / float(seconds)
        status = self._process.wait()
        self._log.seek(0)
        log = self._log.read()[-2000:].decode(errors="replace")
        self.close()
        raise ContestError(f"{self._what} ended with status {status}:\n{log}")

    def close(self) -> None:
        with self._process:
            self._process.kill()
        self._log.close()
