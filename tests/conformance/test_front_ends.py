"""The command and the pytest plugin, each in a process that finds a backend by its entry point."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CASES = "op/exp/far", "op/log/far", "op/top_k/long", "op/glu/limit300"

PLUGIN = """
import os, signal
from ferrule import plugin
from tests.conformance.interpreted import Interpreted, primitives_only

@plugin.hookimpl
def ferrule_backend():
    print(end=os.environ.get("BANNER", ""))
    kernels = {
        "log": lambda call, x: call(x) + 1,
        "sin": lambda call, x: 1 / 0,
        "cos": lambda call, x: signal.raise_signal(signal.SIGSEGV),
    }
    return Interpreted(kernels, primitives_only)
"""

# Whether or not it is listed among the `ferrule` commands, and with none of the oracles.
COMMAND = """
import sys, typer
sys.modules.update(dict.fromkeys(["pytest", "torch", "ml_dtypes"]))
from ferrule.cli.conformance import conformance
typer.run(conformance)
"""


@pytest.fixture
def python(tmp_path):
    (tmp_path / "faulty.py").write_text(PLUGIN)
    (info := tmp_path / "faulty-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[ferrule.backends]\ninterpreted = faulty\n")
    env = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT))),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "ferrule.conformance.pytest_plugin",
    }
    return lambda *arguments, **more: subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path, env=env | more, capture_output=True, text=True
    )


def test_the_command_counts_each_outcome_and_fails_on_a_failure(python):
    arguments = "-c", COMMAND, "--backend", "interpreted:0", "--match", "|".join(CASES)
    done = python(*arguments, "--json", BANNER="Driver 1.0")
    assert done.stderr == "Driver 1.0"
    report = json.loads(done.stdout)
    results = report.pop("results")
    counts = dict.fromkeys(("passed", "failed", "unsupported", "decomposed"), 1)
    assert (done.returncode, report) == (1, {"device": "interpreted:0", **counts})
    assert [result["name"] for result in results] == list(CASES)

    done = python(*arguments, "--verbose")
    assert (done.returncode, done.stderr.split()) == (1, list(CASES))
    assert "FAILED op/log/far: Run 1. Output out0 of log(" in done.stdout
    assert "unsupported in 1 of the cases: top_k: no kernel" in done.stdout
    assert done.stdout.endswith("interpreted:0: 1 passed, 1 failed, 1 unsupported, 1 decomposed\n")


def test_a_traceback_is_shown_on_request_and_by_pytest(python):
    arguments, line = ("-c", COMMAND, "--backend", "interpreted", "--match", "op/sin/far"), "1 / 0"
    plain = python(*arguments)
    assert "faulty.py" in plain.stdout and line not in plain.stdout + plain.stderr
    assert line in python(*arguments, "--verbose").stderr
    assert line in python("-m", "pytest", "--ferrule-backend=interpreted", "-kop/sin/far").stdout


def test_a_crash_shows_where_it_was(python):
    done = python("-c", COMMAND, "--backend", "interpreted", "--match", "op/cos/far")
    assert done.returncode == -signal.SIGSEGV and "faulty.py" in done.stderr


def test_the_command_needs_no_test_dependency(python):
    done = python("-c", COMMAND, "--backend", "cpu", "--match", "cast/|model/llama/q4_k-q8_0")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "cpu:0: 32 passed, 0 failed, 0 unsupported, 0 decomposed\n"


def test_pytest_runs_the_cases_with_no_test_file(python):
    done = python("-m", "pytest", "--ferrule-backend", "interpreted", "-k", " or ".join(CASES))
    assert done.returncode == 1
    assert "FAILED ferrule-interpreted::op/log/far" in done.stdout
    for count in ("1 failed", "1 passed", "1 skipped", "1 decomposed"):
        assert count in done.stdout.splitlines()[-1]


def test_pytest_adds_the_matrix_to_a_projects_own_tests(python, tmp_path):
    from ferrule.conformance.suite import select

    (tmp_path / "test_own.py").write_text("def test_own():\n    pass\n")
    done = python("-m", "pytest", "--ferrule-backend=cpu", "--ferrule-full", "--collect-only", "-q")
    names = [line for line in done.stdout.splitlines() if "::" in line]
    cases = [f"ferrule-cpu::{case.name}" for case in select(full=True)]
    assert names == ["test_own.py::test_own", *cases]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--ferrule-backend=absent", "No backend named"),
        ("--ferrule-full", "needs --ferrule-backend"),
    ],
)
def test_pytest_refuses_to_run_without_the_backend(python, flag, message):
    done = python("-m", "pytest", flag)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and message in done.stderr


def test_the_plugin_does_nothing_unless_asked(python, tmp_path):
    (tmp_path / "test_own.py").write_text(
        "import sys\n"
        "def test_own():\n"
        "    assert 'ferrule.conformance.pytest_plugin' in sys.modules\n"
        "    assert not {'numpy', 'ferrule.ir', 'ferrule.plugin'} & sys.modules.keys()\n"
    )
    done = python("-m", "pytest", "-q")
    assert done.stdout.splitlines()[-1].startswith("1 passed in"), done.stdout
