"""Runs conformance cases in a process of their own, since a driver reads its settings once."""

import dataclasses
import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

from ferrule.conformance import Result
from ferrule.conformance.suite import select
from ferrule.conformance.target import Target


def in_two(names):
    """A driver spends its time compiling, so each of two processes takes whole kernels."""
    products = [name for name in names if re.search("matmul|norm_glu|products", name)]
    return products, [name for name in names if name not in products]


def run_cases(make_backend, names, folder, environment=None, under=()):
    """Gives the device's name, the results, and all that the process printed. `make_backend` is
    pickled, and `under` is a command that runs Python."""
    folder.mkdir(exist_ok=True)
    (folder / "job").write_bytes(pickle.dumps((make_backend, names)))
    done = subprocess.run(
        [*under, sys.executable, "-m", __name__, folder],
        env=os.environ | (environment or {}),
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    device, rows = json.loads((folder / "results.json").read_bytes())
    return device, [Result(*row) for row in rows], done.stdout + done.stderr


def main(folder):
    make_backend, names = pickle.loads((folder / "job").read_bytes())
    cases = {case.name: case for case in select(full=True)}
    with Target(make_backend()) as target:
        rows = [dataclasses.astuple(target.run(cases[name])) for name in names]
    (folder / "results.json").write_text(json.dumps([target.info.name, rows]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
