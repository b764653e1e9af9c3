"""Seeded damage to all that Ferrule parses."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cpu import builds
from tests.release.mutations import KINDS


def assert_survives(module, kind, count, builds=(), **environment):
    run = subprocess.run(
        [sys.executable, "-m", f"tests.release.{module}", *builds, kind, str(count)],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-20:] + run.stderr[:2000] + run.stderr[-2000:]
    accepted = int(run.stdout.split()[-1])
    assert accepted == count if kind == "reply" else 0 < accepted < count


@pytest.mark.parametrize("count", [40, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_input_opens_or_is_refused(kind, count):
    assert_survives("mutations", kind, count)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "reply"])
@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_under_a_sanitizer(sanitizer, kind):
    """A reply reaches none of Ferrule's native code."""
    built = builds.sanitized_executor(sanitizer), builds.sanitized(sanitizer)
    assert_survives("sanitized", kind, 200, built, **builds.sanitizer_environment(sanitizer))
