"""What came of each case, and the counts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Outcome = Literal["passed", "decomposed", "unsupported", "failed"]
OUTCOMES = "passed", "failed", "unsupported", "decomposed"


@dataclass(frozen=True)
class Result:
    name: str
    outcome: Outcome
    """`passed` ran as written. `decomposed` was right too, but as simpler ops or on decoded
    weights. `unsupported` needs something that the device declines, and did not run."""
    detail: str
    """What went wrong, or the device's reason for declining."""
    seconds: float
    traceback: str = ""
    """Of the exception that failed it, if one did."""


@dataclass(frozen=True)
class Report:
    device: str
    results: tuple[Result, ...]

    def __str__(self) -> str:
        counts = ", ".join(f"{self._count(outcome)} {outcome}" for outcome in OUTCOMES)
        lines = [f"FAILED {result.name}: {result.detail}" for result in self.failures]
        return "\n".join([*lines, f"{self.device}: {counts}"])

    @property
    def passed(self) -> int:
        return self._count("passed")

    @property
    def failed(self) -> int:
        return self._count("failed")

    @property
    def unsupported(self) -> int:
        return self._count("unsupported")

    @property
    def decomposed(self) -> int:
        return self._count("decomposed")

    @property
    def failures(self) -> tuple[Result, ...]:
        return tuple(result for result in self.results if result.outcome == "failed")

    def _count(self, outcome: str) -> int:
        return sum(result.outcome == outcome for result in self.results)
