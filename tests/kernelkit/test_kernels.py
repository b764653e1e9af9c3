"""Kernel signatures, and that the portable kernels keep to what C and C++ share with GLSL."""

import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ferrule import BackendError, ir
from ferrule.kernelkit import foundation, portable_kernels, read_defines, read_kernels
from ferrule.kernelkit.layouts import has_layout


def test_a_file_of_kernels(tmp_path):
    (tmp_path / "own.h").write_text('#include "splits.h"\n#define BLOCK 16u  // Keys.\n')
    (tmp_path / "two.c").write_text(
        '#include "own.h"\n#include "splits.h"\n'
        "KERNEL first(Values w,\n    Size count) {\n  if (a) {\n  }\n}\n"
        "KERNEL second(Out y) {\n  b();\n}\n"
    )
    first, second = read_kernels(tmp_path / "two.c").values()
    assert [(field.kind, field.name) for field in first.fields] == [
        ("In", "w_words"),
        ("Constant", "w_format"),
        ("uint", "w_groups"),
        ("uint", "count_dim"),
        ("uint", "count_scale"),
    ]
    assert (first.body, second.body) == ("  if (a) {\n  }\n", "  b();\n")
    assert first.preamble.count("uint split_count(") == 1 and "KERNEL" not in first.preamble
    assert read_defines(str(tmp_path / "own.h")) == {"BLOCK": 16}


@pytest.mark.parametrize("parameter", ["double x", "uint", "const uint x"])
def test_a_bad_parameter_is_named(tmp_path, parameter):
    (tmp_path / "bad.c").write_text(f"KERNEL bad(Out y, {parameter}) {{\n}}\n")
    with pytest.raises(BackendError, match=f"bad in bad.c has the parameter '{parameter}'"):
        read_kernels(tmp_path / "bad.c")


@pytest.mark.parametrize("first", ["KERNEL a(Out y) { b(); }", "KERNEL a(Out y)\n{\n}"])
def test_a_kernel_that_cannot_be_read_is_not_passed_over(tmp_path, first):
    (tmp_path / "bad.c").write_text(f"{first}\nKERNEL good(Out y) {{\n}}\n")
    with pytest.raises(BackendError, match=r"A kernel in bad\.c cannot be read"):
        read_kernels(tmp_path / "bad.c")


@pytest.mark.parametrize("language", ["c", "c++"])
def test_the_portable_kernels_compile_as(language):
    """OpenCL's kernels are C, and those of CUDA and SYCL are C++."""
    dialect = Path(__file__).with_name("dialect.h").read_text()
    for kernel in portable_kernels().values():
        fields = ", ".join(f"{field.kind} {field.name}" for field in kernel.fields)
        entry = f"void {kernel.name}({fields}) {{\n{kernel.prologue}{kernel.body}}}"
        flags = "-fsyntax-only", "-Werror", "-Wsign-compare", "-Wdouble-promotion", "-pedantic"
        done = subprocess.run(
            ["c++", "-x", language, *flags, "-"],
            input="\n".join([dialect, foundation(), kernel.preamble, entry]),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr


def test_names_that_start_with_an_underscore_are_left_to_dialects():
    for kernel in portable_kernels().values():
        names = " ".join(field.name for field in kernel.fields)
        assert not re.findall(r"\b_\w+", f"{names} {foundation()} {kernel.preamble} {kernel.body}")


def test_every_type_has_a_layout():
    assert all(map(has_layout, ir.dtypes.BY_NAME.values()))


def test_threads_that_read_a_file_at_once_get_the_same_kernels(monkeypatch, tmp_path):
    path, both, read = tmp_path / "one.c", threading.Barrier(2, timeout=20), Path.read_text
    path.write_text("KERNEL one(Out y) {\n  store(y, 0u, 1u);\n}\n")
    monkeypatch.setattr(Path, "read_text", lambda x, **more: (both.wait(), read(x, **more))[1])
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(read_kernels, [path, path])
    assert first["one"] is second["one"]
