"""Runs conformance cases on one setup. A driver reads its settings once, so each has a process."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from ferrule.conformance import Result
from ferrule.conformance.suite import select
from ferrule.conformance.target import Target
from ferrule_vulkan import glsl
from ferrule_vulkan.backend import VulkanBackend
from ferrule_vulkan.build import build
from tests.vulkan.setups import EMULATED, SETUPS, complaints


def run_cases(setup, names, folder, without_barriers=False):
    """Gives the results, and what the validation layer said."""
    folder.mkdir(exist_ok=True)
    job = {"setup": setup, "names": names, "without_barriers": without_barriers}
    (folder / "job.json").write_text(json.dumps(job))
    done = subprocess.run(
        [sys.executable, "-m", __name__, folder],
        env=os.environ | (SETUPS | EMULATED)[setup].environment(),
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    results = [Result(*row) for row in json.loads((folder / "results.json").read_text())]
    return results, complaints(done.stdout + done.stderr)


def main(folder):
    job = json.loads((folder / "job.json").read_text())
    setup, spirv = (SETUPS | EMULATED)[job["setup"]], None
    if job["setup"] in EMULATED:
        glsl.SHADERS = shutil.copytree(glsl.SHADERS, folder / "shaders")
        emulation = Path(__file__).with_name("emulated_cooperative.glsl")
        shutil.copy(emulation, glsl.SHADERS / "cooperative.glsl")
    if setup.features:
        build(setup.prefix / "bin/glslc", spirv := folder / "spirv")
    if job["without_barriers"]:
        from ferrule.kernelkit import launcher

        launcher.into_waves = lambda launches: [launches]
    backend = VulkanBackend(lambda found: dataclasses.replace(found, **setup.features), spirv)
    cases = {case.name: case for case in select(full=True)}
    with Target(backend) as target:
        assert target.info.name.endswith(setup.shows), target.info.name
        results = [dataclasses.astuple(target.run(cases[name])) for name in job["names"]]
    (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
