"""Runs conformance cases on one setup."""

import dataclasses
import shutil
from functools import partial
from pathlib import Path

from ferrule.kernelkit import launcher
from ferrule_vulkan import glsl
from ferrule_vulkan.backend import VulkanBackend
from ferrule_vulkan.build import build
from tests.conformance import worker
from tests.vulkan.setups import EMULATED, SETUPS, complaints


def run_cases(name, cases, folder, without_barriers=False):
    """Gives the results, and what the validation layer said."""
    setup, make = (SETUPS | EMULATED)[name], partial(backend, name, folder, without_barriers)
    device, results, output = worker.run_cases(make, cases, folder, setup.environment())
    assert device.endswith(setup.shows), device
    return results, complaints(output)


def backend(name, folder, without_barriers):
    setup, spirv = (SETUPS | EMULATED)[name], None
    if name in EMULATED:
        glsl.SHADERS = shutil.copytree(glsl.SHADERS, folder / "shaders")
        emulation = Path(__file__).with_name("emulated_cooperative.glsl")
        shutil.copy(emulation, glsl.SHADERS / "cooperative.glsl")
    if setup.features:
        build(setup.prefix / "bin/glslc", spirv := folder / "spirv")
    if without_barriers:
        launcher.into_waves = lambda launches: [launches]
    return VulkanBackend(lambda found: dataclasses.replace(found, **setup.features), spirv)
