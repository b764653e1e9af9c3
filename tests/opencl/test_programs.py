"""The cache of program binaries, and the user's library of them."""

import hashlib
import shutil
import subprocess
import sys

import pytest

from ferrule import BackendError, ir, runtime
from ferrule_opencl import adapters, programs
from ferrule_opencl.api import cl
from tests.models.tiny import write_llama
from tests.opencl.setups import edit_sources

GRAPH = ir.Graph({"y": ir.exp(ir.input("x", [2])) + 1})


@pytest.fixture
def cache(monkeypatch, tmp_path):
    adapters.adapters()  # PoCL's own cache stays where it is, since it has now read its settings.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/ferrule/kernels/opencl"


@pytest.fixture
def library(monkeypatch, tmp_path):
    (tmp_path / "library").mkdir()
    monkeypatch.setenv(programs.LIBRARY, str(tmp_path / "library"))
    return tmp_path / "library"


@pytest.fixture
def compiled(monkeypatch):
    """The kernels whose source reached the driver."""
    names, program = [], cl.Program

    class Spy(program):
        def __init__(self, context, *given):
            if len(given) == 1:
                names.append(given[0].split("void run_")[1].split("(")[0])
            super().__init__(context, *given)

    monkeypatch.setattr(cl, "Program", Spy)
    return names


def run(compiled):
    """Gives the result at zero, and the kernels that had to be compiled for it."""
    compiled.clear()
    with runtime.compile(GRAPH, "opencl", strict=True) as graph:
        return graph(x=[0, 0])["y"][0], sorted(compiled)


def entries(cache):
    return [path for path in cache.iterdir() if not path.suffix]


def vendors_binary(cache, library, old="", new=""):
    """Builds `unary` from the source that the cache shows, with a change, as a vendor would."""
    (source,) = cache.glob("unary_*.cl")
    text, context = source.read_text(encoding="utf-8"), cl.Context([adapters.adapters()[0].device])
    assert old in text
    program = cl.Program(context, text.replace(old, new)).build(cache_dir=False)
    path = library / f"{source.stem}.bin"
    path.write_bytes(program.binaries[0])
    return path


def test_a_second_start_compiles_nothing(cache, compiled, tmp_path):
    path, answers = write_llama(tmp_path / "model.gguf"), []
    for first in (True, False):
        compiled.clear()
        with runtime.load(path, "opencl", strict=True) as model:
            answers.append(model.generate([1] * 40, max_tokens=2, temperature=0).tokens)
        assert set(compiled) > {"matvec", "tiled", "attention"} if first else not compiled
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: hashlib.sha256(b"Another driver's").digest() + b"Another driver's",
    ],
    ids=["empty", "cut", "flipped", "refused"],
)
def test_a_damaged_binary_is_rebuilt(cache, compiled, spoil):
    run(compiled)
    entry = entries(cache)[0]
    entry.write_bytes(spoil(entry.read_bytes()))
    result, rebuilt = run(compiled)
    assert (result, len(rebuilt)) == (2, 1)
    assert run(compiled) == (2, [])


def test_a_new_driver_or_source_makes_a_binary_stale(cache, compiled, monkeypatch):
    assert run(compiled) == (2, ["binary", "unary"])
    with monkeypatch.context() as patch:
        patch.setattr(cl.Device, "driver_version", "99.0")
        assert run(compiled) == (2, ["binary", "unary"])
    with monkeypatch.context() as patch:
        patch.setenv("PYOPENCL_BUILD_OPTIONS", "-cl-fast-relaxed-math")
        assert run(compiled) == (2, ["binary", "unary"])
    edit_sources(monkeypatch.setattr, "as_uint(exp(x))", "as_uint(exp(x) + 1.0f)")
    assert run(compiled) == (3, ["binary", "unary"])


def test_a_cache_that_cannot_be_written_costs_only_time(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null/cache")
    monkeypatch.setenv("POCL_CACHE_DIR", str(tmp_path))
    command = "conformance", "--backend=opencl", "--match=op/exp/limit1$"
    subprocess.run([sys.executable, "-m", "ferrule", *command], check=True)


def test_a_copy_of_the_cache_is_a_library(cache, library, compiled):
    run(compiled)
    shutil.copytree(cache, library, dirs_exist_ok=True)
    shutil.rmtree(cache)
    assert run(compiled) == (2, [])
    entries(library)[0].unlink()
    assert len(run(compiled)[1]) == 1


def test_a_vendors_binary_is_preferred_and_the_rest_fall_back(cache, library, compiled):
    run(compiled)
    vendors_binary(cache, library, "as_uint(exp(x))", "as_uint(40.0f)")
    assert run(compiled) == (41, [])
    shutil.rmtree(cache)
    assert run(compiled) == (41, ["binary"])


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("run_unary", "run_other", "INVALID_KERNEL_NAME"),
        ("uint count_scale)", "uint count_scale, uint more)", "takes 9 arguments, not 8"),
        ("size(128, 1, 1)", "size(64, 1, 1)", "groups of 64 threads"),
    ],
)
def test_an_incompatible_binary_is_named(cache, library, compiled, caplog, old, new, reason):
    run(compiled)
    path = vendors_binary(cache, library, old, new)
    assert run(compiled) == (2, [])
    assert str(path) in caplog.text and reason in caplog.text


@pytest.mark.parametrize("make", [b"", b"For another GPU", None])
def test_a_file_that_is_no_binary_is_named(cache, library, compiled, caplog, make):
    run(compiled)
    (source,) = cache.glob("unary_*.cl")
    path = library / f"{source.stem}.bin"
    path.mkdir() if make is None else path.write_bytes(make)
    assert run(compiled) == (2, [])
    assert f"not using {path}" in caplog.text


def test_a_library_that_is_not_there(monkeypatch, tmp_path):
    monkeypatch.setenv(programs.LIBRARY, str(tmp_path / "absent"))
    with pytest.raises(BackendError, match=r"FERRULE_OPENCL_KERNELS names .*absent, which is not"):
        run([])


def test_a_failed_build_shows_the_log(cache, monkeypatch):
    edit_sources(monkeypatch.setattr, "as_uint(exp(x))", "missing")
    with pytest.raises(
        BackendError, match=r"(?s)cannot build the kernel unary.*BASELINE=64.*identifier 'missing'"
    ):
        run([])
    assert not entries(cache)
