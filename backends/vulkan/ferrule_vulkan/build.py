"""Compiles every shader to SPIR-V: `python -m ferrule_vulkan.build GLSLC FOLDER`."""

from __future__ import annotations

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count
from pathlib import Path

from ferrule_vulkan.glsl import Shader, every_shader, needs_cores

_PROBE = "#version 450\n#extension GL_KHR_cooperative_matrix : require\nvoid main() {}"


def build(glslc: str, folder: Path) -> None:
    """A compiler that is too old for cooperative matrices builds all the rest."""

    def compiled(source: str) -> subprocess.CompletedProcess[bytes]:
        # Not optimized: before specialization, that only inlines every format into every caller.
        flags = "-fshader-stage=compute", "--target-env=vulkan1.2"
        command = [glslc, *flags, "-", "-o", "-"]
        return subprocess.run(command, input=source.encode(), capture_output=True)

    def write(shader: Shader) -> None:
        done = compiled(shader.source)
        if done.returncode:
            sys.exit(f"{glslc} cannot compile {shader.file_name}:\n{done.stderr.decode()}")
        (folder / shader.file_name).write_bytes(done.stdout)

    modern = compiled(_PROBE).returncode == 0
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("*.spv"):
        stale.unlink()
    with ThreadPoolExecutor(cpu_count()) as pool:
        list(pool.map(write, (s for s in every_shader() if modern or not needs_cores(s.kernel))))


if __name__ == "__main__":
    build(sys.argv[1], Path(sys.argv[2]))
