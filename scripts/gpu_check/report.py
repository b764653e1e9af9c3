"""The parts of a check, the time that each may take, and the Markdown page of their outcomes."""

from __future__ import annotations

import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from scripts.gpu_check import CheckError

_LEEWAY = 3
_LOG_CHARACTERS = 3000


@dataclass(frozen=True)
class Outcome:
    status: Literal["passed", "failed", "not run", "unfinished"]
    summary: str = ""
    details: str = ""
    """Markdown."""


@dataclass(frozen=True)
class Part:
    name: str
    weight: float
    """About the seconds that it should take."""
    run: Callable[[float], Outcome]
    """Takes its deadline."""


@dataclass
class Report:
    path: Path
    title: str
    facts: dict[str, str] = field(default_factory=dict)
    outcomes: dict[str, tuple[Outcome, float]] = field(default_factory=dict)
    """Each with the seconds that it took."""
    finished: bool = False

    @property
    def verdict(self) -> str:
        if any(outcome.status == "failed" for outcome, _ in self.outcomes.values()):
            return "failed" if self.finished else "failed, and unfinished"
        return "passed" if self.finished else "unfinished"

    def run(self, parts: Sequence[Part], end: float) -> None:
        """A part may take well over its share of the time left, but never all that others need."""
        self.outcomes |= {part.name: (Outcome("unfinished"), 0) for part in parts}
        self.save()
        for at, part in enumerate(parts):
            start, claim = time.monotonic(), _LEEWAY * part.weight
            share = claim / (claim + sum(later.weight for later in parts[at + 1 :]))
            try:
                outcome = part.run(start + (end - start) * share)
            except CheckError as error:
                outcome = Outcome("failed", str(error))
            except Exception as error:  # A fault in the check must not cost the other parts.
                outcome = Outcome("failed", repr(error), verbatim(traceback.format_exc()))
            self.outcomes[part.name] = outcome, time.monotonic() - start
            self.save()
            print(f"{part.name}: {outcome.status}. {outcome.summary}", file=sys.stderr)

    def save(self) -> None:
        with tempfile.TemporaryDirectory(dir=self.path.parent, prefix=".gpu-check-") as folder:
            draft = Path(folder, self.path.name)
            draft.write_text(self._page(), encoding="utf-8", errors="replace")
            draft.replace(self.path)

    def _page(self) -> str:
        rows = [
            (name, outcome.status, f"{seconds:.0f}", outcome.summary)
            for name, (outcome, seconds) in self.outcomes.items()
        ]
        left_out = any(outcome.status == "not run" for outcome, _ in self.outcomes.values())
        sections = [
            f"# {self.title}: {self.verdict}{', with parts not run' * left_out}",
            table(("Fact", "Value"), self.facts.items()),
            table(("Part", "Outcome", "Seconds", "Summary"), rows),
        ]
        for name, (outcome, _) in self.outcomes.items():
            if outcome.details:
                sections += f"## {_escaped(name)}", outcome.details
        return "\n\n".join(sections) + "\n"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([_escaped(str(x)) for x in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def verbatim(log: str) -> str:
    """Of a long log, the start has the first error and the end has the last words."""
    if len(log) > 2 * _LOG_CHARACTERS:
        log = f"{log[:_LOG_CHARACTERS]}\n[...]\n{log[-_LOG_CHARACTERS:]}"
    fence = "``" + max(re.findall("`+", log), default="`")
    return f"{fence}\n{log.strip()}\n{fence}" if log.strip() else ""


def _escaped(text: str) -> str:
    return re.sub(r"[\\|<`*\[]", r"\\\g<0>", " ".join(text.split()))
