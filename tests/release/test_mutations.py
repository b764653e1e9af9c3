"""Seeded damage to each file that Ferrule parses. That to tool calls is in text/test_parsing.py."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.release.mutations import KINDS


@pytest.mark.parametrize("count", [40, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_opens_or_is_refused(kind, count):
    command = [sys.executable, "-m", "tests.release.mutations", kind, str(count)]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-20:] + run.stderr[-3000:]
    assert int(run.stdout.split()[-1]) < count
