import errno
import os
import shutil
import subprocess
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest

from ferrule.errors import InputError, ModelError
from ferrule.ir.dtypes import Q8_0
from ferrule.weights import cache as cache_module
from ferrule.weights import open_checkpoint, pieces
from ferrule.weights.replacing import _stem
from tests.weights.builders import contents, llama_tensors, write_folder


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "modèle", llama_tensors(ml_dtypes.bfloat16, bias=True))


def load(folder, **options):
    return open_checkpoint(folder, quantize="Q8_0", **options)


def test_matrices_are_quantized_as_the_gguf_package_does(folder, monkeypatch):
    monkeypatch.setattr(pieces, "_SLAB_VALUES", 100)
    plain, quantized = open_checkpoint(folder), load(folder)
    expected = contents(plain)
    for name, weight in plain.tensors.items():
        if len(weight.shape) == 2 and "ffn_down" not in name:  # Its rows of 48 do not divide.
            blocks = gguf.quantize(weight.values(), gguf.GGMLQuantizationType.Q8_0)
            expected[name] = (Q8_0, weight.shape, blocks.tobytes())
    assert contents(quantized) == expected
    assert quantized.file_type == "Q8_0"
    changed = {key for key, value in plain.metadata.items() if quantized.metadata[key] != value}
    assert changed == {"general.file_type"}
    theirs = {
        tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(quantized.path).tensors
    }
    assert theirs == {name: data for name, (_, _, data) in expected.items()}


def test_a_second_load_does_not_read_the_safetensors(folder, cache):
    first = load(folder)
    path = folder / "model.safetensors"
    status = path.stat()
    path.write_bytes(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert contents(load(folder)) == contents(first)
    assert first.path.parent == cache


def test_a_changed_source_replaces_the_copy(folder, cache):
    before = contents(load(folder))
    write_folder(folder, llama_tensors(ml_dtypes.bfloat16, bias=True, seed=1))
    assert contents(load(folder)) != before
    (folder / "chat_template.jinja").write_text("new")
    assert load(folder).metadata["tokenizer.chat_template"] == "new"
    assert len(list(cache.glob("*.gguf"))) == 1


def test_another_format_version_is_rebuilt(folder, monkeypatch):
    load(folder)
    monkeypatch.setattr(cache_module, "FORMAT_VERSION", 99)
    assert load(folder).metadata["ferrule.cache.version"] == 99


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda data: data[:-200], lambda data: data[:-200] + bytes(200)]
)
def test_a_damaged_copy_is_rebuilt(folder, damage):
    first = load(folder)
    expected = contents(first)
    first.path.write_bytes(damage(first.path.read_bytes()))
    assert contents(load(folder)) == expected


@pytest.mark.parametrize(
    ("fault", "raised", "text"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt, None),
        (OSError(errno.ENOSPC, "No space left on device"), ModelError, "no space left"),
    ],
)
def test_a_failed_write_leaves_nothing(folder, cache, monkeypatch, fault, raised, text):
    def fail(*_):
        raise fault

    with monkeypatch.context() as patch:
        patch.setattr(gguf, "quantize", fail)
        with pytest.raises(raised, match=text):
            load(folder)
    assert [path.suffix for path in cache.iterdir()] == [".lock"]
    assert load(folder).file_type == "Q8_0"


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e7])
@pytest.mark.parametrize("place", [(0, 0), (31, 63)])
def test_a_value_that_q8_0_cannot_hold_is_refused_by_its_tensor(tmp_path, cache, value, place):
    tensors = llama_tensors()
    matrix = tensors["model.layers.1.self_attn.o_proj.weight"]
    matrix[place] = value
    with pytest.raises(ModelError, match=r"blk\.1\.attn_output\.weight: it holds NaN"):
        load(write_folder(tmp_path / "model", tensors))
    assert [path.suffix for path in cache.iterdir()] == [".lock"]

    matrix[place] = 8e6
    values = load(write_folder(tmp_path / "model", tensors)).tensors["blk.1.attn_output.weight"]
    assert values.values()[place] == pytest.approx(8e6, rel=1e-3)


def test_a_disk_without_room_is_refused_at_the_start(folder, monkeypatch):
    nearly_full = shutil.disk_usage(folder)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    with pytest.raises(ModelError, match=r"its disk has 1,000 free.*XDG_CACHE_HOME"):
        load(folder)


def test_what_a_killed_load_left_is_removed(folder, cache):
    path = load(folder).path
    path.rename(cache / f"{_stem(path)}0123abcd.partial")
    load(folder)
    assert sorted(file.suffix for file in cache.iterdir()) == [".gguf", ".lock"]


def test_two_processes_build_one_copy(folder):
    program = (
        "import sys, ferrule.weights as w;"
        "w.open_checkpoint(sys.argv[1], quantize='q8_0', progress=True)"
    )
    command = [sys.executable, "-c", program, folder]
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE) for _ in range(2)]
    built = [b"Quantizing" in process.communicate()[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    assert sorted(built) == [False, True]


def test_nothing_is_printed_unless_asked(folder, capfd, caplog):
    load(folder)
    assert capfd.readouterr() == ("", "")
    assert not caplog.records


def test_another_type_is_refused(folder):
    with pytest.raises(InputError, match=r"'q4_0'.*'q8_0'"):
        open_checkpoint(folder, quantize="q4_0")


def test_rope_divisors_survive_quantizing(tmp_path):
    folder = write_folder(tmp_path / "m", rope_scaling={"rope_type": "llama3", "factor": 8})
    plain, quantized = (
        c.tensors["rope_freqs.weight"] for c in (open_checkpoint(folder), load(folder))
    )
    np.testing.assert_array_equal(quantized.values(), plain.values())
