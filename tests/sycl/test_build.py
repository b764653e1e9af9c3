"""The SPIR-V: where it comes from, that a GPU could take it, and that it is built only once."""

import contextlib
import io
import re
import subprocess
import sys
import zipfile
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ferrule import BackendError, ir, runtime
from ferrule.conformance.draws import random_weight
from ferrule.kernelkit.cache import BinaryCache
from ferrule.scheduler import CompiledGraph
from ferrule_sycl import build, modules, opencl_bundle, programs, source, spirv
from ferrule_sycl.adapters import adapters
from ferrule_sycl.backend import SyclBackend
from ferrule_sycl.limits import LANES
from tests.plugin.fakes import schedule
from tests.vulkan.setups import CONDA

# What every Intel GPU has. There is no Float64, and nothing for generic pointers or assertions.
CAPABILITIES = {
    *("Addresses", "Linkage", "Kernel", "Int8", "Int16", "Int64", "Float16Buffer", "Vector16"),
    *("Groups", "SubgroupDispatch", "GroupNonUniformShuffle"),
    *("DotProduct", "DotProductInput4x8BitPacked"),
}


@pytest.fixture
def restart(tmp_path, monkeypatch):
    """Gives a function that forgets what this process has built. The cache starts empty, nothing
    is shipped, and a compile is counted but takes no time."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, module in modules.modules().items():
            archive.writestr(name, module)

    def restart():
        restart.compiles = 0
        modules.modules.cache_clear()
        programs._built.cache_clear()

    def compile_archive(text):
        restart.compiles += 1
        return packed.getvalue()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(modules, "ferrule_sycl", SimpleNamespace(__path__=[tmp_path]))
    monkeypatch.setattr(build, "compile_archive", compile_archive)
    restart()
    yield restart
    restart()


@pytest.fixture
def built_from_spirv(monkeypatch):
    built, create = [], opencl_bundle._cl().clCreateProgramWithIL

    def counted(*arguments):
        built.append(arguments)
        return create(*arguments)

    monkeypatch.setattr(opencl_bundle._cl(), "clCreateProgramWithIL", counted)
    return built


def double():
    x = ir.input("x", [2])
    with contextlib.closing(runtime.compile(ir.Graph({"y": x + x}), "sycl", strict=True)) as run:
        assert list(run(x=[1, 2])["y"]) == [2, 4]


def test_every_kernel_has_a_module():
    assert modules.modules().keys() == set(map(source.entry_name, source.kernels()))
    assert source.number("prelude.hpp", "LANES") == LANES


@pytest.mark.conda
def test_the_modules_are_valid_and_ask_nothing_that_a_gpu_lacks():
    for name, module in modules.modules().items():
        for form in (module, spirv.without_dots(module)):
            subprocess.run([CONDA / "bin/spirv-val", "-"], input=form, check=True)
        assert (module[6], module[5]) <= (1, 4), "The version of SPIR-V that the docs ask for."
        text = subprocess.check_output([CONDA / "bin/spirv-dis", "-"], input=module).decode()
        assert set(re.findall(r"OpCapability (\w+)", text)) <= CAPABILITIES, name
        assert set(re.findall(r'OpExtension "(\w+)"', text)) <= {"SPV_KHR_integer_dot_product"}
        assert all(x.startswith("__spirv_BuiltIn") for x in re.findall(r'"(\S+)" Import', text))
        assert f"SubgroupSize {LANES}\n" in text
        assert ("OpSDot" in text) == name.endswith(("matvec", "tiled"))
        # An array that is indexed at run time would live in memory, not in registers.
        assert not re.search(r"OpVariable \S+ Function", text), name


def test_a_second_start_compiles_nothing(restart, built_from_spirv, capsys):
    double()
    assert restart.compiles == 1 and built_from_spirv
    assert "Compiling the SYCL kernels" in capsys.readouterr().err
    restart()
    built_from_spirv.clear()
    double()
    assert not restart.compiles and not built_from_spirv and not capsys.readouterr().err


def test_a_damaged_cache_is_rebuilt(restart, built_from_spirv):
    double()
    for path in BinaryCache("sycl").folder.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    restart()
    built_from_spirv.clear()
    double()
    assert restart.compiles == 1 and built_from_spirv


def test_native_code_that_the_driver_refuses_is_rebuilt(restart, built_from_spirv, monkeypatch):
    monkeypatch.setattr(opencl_bundle, "_binary_of", lambda program: b"of another release")
    double()
    restart()
    built_from_spirv.clear()
    double()
    assert built_from_spirv


def test_shipped_spirv_needs_no_compiler(restart, tmp_path, monkeypatch):
    (tmp_path / "compiled").mkdir()
    (tmp_path / "compiled" / f"{'0' * 16}.zip").touch()
    build.build(tmp_path / "compiled")
    (shipped,) = (tmp_path / "compiled").iterdir()
    restart()
    monkeypatch.delattr(build, "compiler")
    double()
    assert not restart.compiles
    shipped.write_bytes(shipped.read_bytes()[:1000])
    restart()
    with pytest.raises(BackendError, match=r"Cannot read .*zip: .*Reinstall"):
        double()


def test_kernels_load_through_dpctl_as_they_would_on_level_zero(restart, monkeypatch):
    monkeypatch.setattr(programs, "OpenClBundle", programs.dpctl_bundle)
    double()
    assert len(list(BinaryCache("sycl").folder.iterdir())) == 1


def test_a_failed_compile_shows_the_log():
    with pytest.raises(BackendError, match=r"(?s)cannot compile.*kernels.cpp:1:.*'missing'"):
        build.compile_archive("void f() { missing(); }")


def test_a_failed_build_on_the_device_shows_the_log(monkeypatch):
    """Without the last step of the build, the dot product is a function that no one defines."""
    monkeypatch.setattr(spirv, "finished", lambda module: module)
    prelude = (source.KERNELS / "prelude.hpp").read_text(encoding="utf-8")
    archive = build.compile_archive(
        prelude + "ENTRY void f(Out y) { *y = ferrule_packed_dot(*y, 1); }"
    )
    (module,) = modules._unpacked(archive).values()
    for bundle in (opencl_bundle.OpenClBundle, programs.dpctl_bundle):
        with pytest.raises(BackendError, match=r"(?s)compiler's log.*ferrule_packed_dot"):
            bundle(adapters()[-1], module)


def test_a_driver_without_dot_products_gives_the_same_sums(monkeypatch):
    rng, refused = np.random.default_rng(0), []
    weight = ir.constant(random_weight(rng, ir.Q4_0, 5, 64))
    graph = ir.Graph({"y": ir.matmul(ir.constant(rng.normal(size=(1, 64))), weight)})

    def product(gpu):
        programs._built.cache_clear()
        backend = SyclBackend(partial(replace, gpu=gpu))
        with contextlib.closing(schedule(backend, strict=True)) as scheduler:
            return CompiledGraph(graph, scheduler)()["y"]

    def old_driver(adapter, module):
        if b"SPV_KHR_integer_dot_product" in module:
            refused.append(module)
            raise BackendError("unknown extension")
        return opencl_bundle.OpenClBundle(adapter, module)

    expected = product(gpu=False)
    monkeypatch.setattr(programs, "OpenClBundle", old_driver)
    assert expected.any() and np.array_equal(product(gpu=True), expected) and len(refused) == 1


def test_a_compiler_of_another_release_is_not_called(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda package: "2026.20.0")
    with pytest.raises(BackendError, match=r"needs intel-sycl-rt 2026\.2, and it is 2026\.20\.0"):
        build.compile_archive("")


@pytest.mark.slow
def test_the_command_writes_what_a_first_use_compiles(tmp_path):
    subprocess.run([sys.executable, "-m", "ferrule_sycl.build", tmp_path], check=True)
    written = Path(tmp_path, build.archive_name()).read_bytes()
    assert modules._unpacked(written) == modules.modules()
