import resource
import shutil
import signal
import threading
import tracemalloc

import gguf
import huggingface_hub
import numpy as np
import pytest

from ferrule import runtime
from ferrule.convert import writing
from ferrule.convert.mixes import MIXES
from ferrule.weights import open_checkpoint, pieces, read_metadata
from tests.convert import folders
from tests.convert.folders import read_tensors, write_folder
from tests.weights import builders
from tests.weights.test_hub import FakeHub

UP = "model.layers.0.mlp.up_proj.weight"
# Over what each type leaves in Gaussian values, and under what a type with one bit less does.
ERRORS = {
    "F32": 0,
    "F16": 3e-4,
    "BF16": 2e-3,
    "Q8_0": 0.006,
    "Q6_K": 0.02,
    "Q3_K": 0.17,
    "Q2_K": 0.32,
}
ERRORS |= dict.fromkeys(["Q5_0", "Q5_1", "Q5_K"], 0.05)
ERRORS |= dict.fromkeys(["Q4_0", "Q4_K", "IQ4_NL", "IQ4_XS"], 0.1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("convert") / "tiny")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "model.gguf"


@pytest.fixture
def convert(ferrule, out):
    def call(source, kind="q8_0", *flags, to=out):
        return ferrule("convert", source, to, "--type", kind, "--no-progress", *flags)

    return call


@pytest.fixture
def older(out):
    """A file in the output's place, which a failure must leave as it is, and alone."""
    out.write_bytes(b"older")
    yield
    assert list(out.parent.iterdir()) == [out]
    assert out.read_bytes() == b"older"


def test_the_help_lists_every_type(ferrule):
    listed = ferrule("convert", "--help").out.replace(",", " ").replace(".", " ").split()
    mixes = "q2_k q3_k_s q3_k_m q3_k_l q4_k_s q4_k_m q5_k_s q5_k_m q6_k"
    assert set(listed) >= set(MIXES) == {*f"f16 bf16 q8_0 q4_0 q5_0 {mixes} iq4_nl iq4_xs".split()}


@pytest.mark.parametrize("kind", MIXES)
def test_every_type_holds_the_model_as_ferrule_reads_it(convert, folder, out, kind):
    outcome = convert(folder, kind.upper())
    assert outcome.status == 0
    source, written = open_checkpoint(folder).tensors, read_tensors(out)
    assert written.keys() == source.keys()
    assert written["blk.0.ffn_up.weight"][0] == MIXES[kind].main
    for name, (stored_as, values) in written.items():
        exact = source[name].values()
        assert np.linalg.norm(values - exact) <= ERRORS[stored_as] * np.linalg.norm(exact), name
    file_type = gguf.LlamaFileType(read_metadata(out)["general.file_type"])
    assert file_type.name == f"MOSTLY_{kind.upper()}"
    for name, weight in open_checkpoint(out).tensors.items():
        np.testing.assert_array_equal(weight.values(), written[name][1])


def test_the_output_runs_as_the_source_does(convert, tmp_path, out):
    yarn = {"rope_type": "yarn", "factor": 4, "attention_factor": 1.7, "beta_fast": 16}
    folder = write_folder(tmp_path / "yarn", rope_scaling=yarn)
    assert "--yarn-beta-fast 16" in convert(folder, "f16").err
    assert "llama.rope.scaling.yarn_attn_factor" not in read_metadata(out)
    assert read_metadata(out)["tokenizer.chat_template"] == folders.TEMPLATE
    text = "The sky is <think>blue</s> at 10."
    ids = folders.byte_level().encode(text).ids
    with runtime.load(folder, backend="cpu") as source, runtime.load(out, backend="cpu") as model:
        assert model.tokenize(text) == ids
        np.testing.assert_allclose(model.logits(ids), source.logits(ids), atol=0.01)


def test_progress_goes_to_standard_error(ferrule, model, out):
    outcome = ferrule("convert", model, out, "--type", "q8_0")
    assert "Converting to Q8_0: 100%" in outcome.err
    assert outcome.out.startswith(f"{out}: ") and "Q8_0 9" in outcome.out


def test_threads_and_parts_do_not_change_the_file(convert, folder, out, monkeypatch):
    convert(folder, "q4_k_m", "--threads", 1)
    whole = out.read_bytes()
    out.write_bytes(b"to be replaced")
    monkeypatch.setattr(pieces, "_SLAB_VALUES", 5000)
    assert convert(folder, "q4_k_m", "--threads", 3).status == 0
    assert out.read_bytes() == whole


def test_memory_is_bounded_by_the_parts(convert, tmp_path, out, monkeypatch):
    data = np.ones((64, 128, 512), np.float32).tobytes()
    experts = builders.tensor("blk.0.ffn_up_exps.weight", (512, 128, 64))
    (tmp_path / "big.gguf").write_bytes(builders.gguf_bytes([], [experts], data))
    monkeypatch.setattr(pieces, "_SLAB_VALUES", 1 << 15)
    tracemalloc.start()
    try:
        assert convert(tmp_path / "big.gguf", "f16", "--threads", 2).status == 0
        assert tracemalloc.get_traced_memory()[1] < len(data) / 8
    finally:
        tracemalloc.stop()
    assert read_tensors(out)["blk.0.ffn_up_exps.weight"][1].tobytes() == data


def test_a_ggufs_metadata_is_copied_with_its_types(convert, tmp_path, out):
    kept = [
        builders.entry("small", builders.U16, b"\7\0"),
        builders.entry("empty", builders.ARRAY, builders.array(builders.U32, 0)),
        builders.entry("not.utf8", builders.STRING, (1).to_bytes(8, "little") + b"\xff"),
    ]
    entries = [*kept, builders.number("general.alignment", 16)]
    source = builders.gguf_bytes(entries, [builders.tensor("norm")], bytes(64))
    (tmp_path / "in.gguf").write_bytes(source)
    assert convert(tmp_path / "in.gguf").status == 0
    assert b"".join(kept) in out.read_bytes()
    assert "general.alignment" not in read_metadata(out)


def test_shards_are_joined_and_never_overwritten(convert, tmp_path, out):
    shards = [tmp_path / f"m-0000{number}-of-00002.gguf" for number in (1, 2)]
    for index, shard in enumerate(shards):
        shard.write_bytes(builders.shard_bytes(index, 2))
    assert convert(shards[1], to=shards[0]).failed_with("is the model that is being converted")
    assert convert(shards[1]).status == 0
    assert [values[0] for _, values in read_tensors(out).values()] == [0, 1]
    assert read_metadata(out)["general.name"] == "sharded"
    assert "split.count" not in read_metadata(out)


def test_a_quantized_source_is_warned_of(convert, folder, tmp_path, out, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cached = open_checkpoint(folder, quantize="q8_0").path
    assert "is already quantized (Q8_0)" in convert(cached, "q4_0").err
    assert convert(cached, "q8_0").err == ""
    assert read_metadata(out)["tokenizer.ggml.pre"] == "gpt-2"


def test_a_hub_name_means_the_safetensors(convert, tmp_path, model, monkeypatch):
    hub = FakeHub(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "model_info", hub.model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.hf_hub_download)
    hub.add("tiny-Q4_K_M.gguf")
    shutil.copy(model, hub.remote / "tiny-F32.gguf")
    assert convert("acme/tiny").failed_with("only GGUF files")
    assert convert("acme/tiny:F32").status == 0
    write_folder(hub.remote)
    assert convert("acme/tiny").status == 0
    assert "model.safetensors" in hub.fetched and "tiny-Q4_K_M.gguf" not in hub.fetched


@pytest.mark.parametrize(
    ("name", "value", "kind", "cause"),
    [
        (UP, np.nan, "q4_k_m", "blk.0.ffn_up.weight holds NaN or infinity"),
        (UP, np.inf, "bf16", "blk.0.ffn_up.weight holds NaN or infinity"),
        (UP, -np.inf, "q8_0", "blk.0.ffn_up.weight holds NaN or infinity"),
        ("model.norm.weight", np.nan, "f16", "output_norm.weight holds NaN or infinity"),
        (UP, -1e5, "f16", "blk.0.ffn_up.weight holds a value of size 1e+05, too large for F16"),
        (UP, 3.4e38, "bf16", "too large for BF16"),
    ],
)
def test_a_value_that_cannot_be_stored_is_refused(
    convert, tmp_path, older, name, value, kind, cause
):
    weights = folders.tensors()
    weights[name].flat[-3] = value
    outcome = convert(write_folder(tmp_path / "bad", weights), kind)
    assert outcome.status == 1
    assert cause in outcome.err


def test_bad_arguments_are_refused(convert, model, tmp_path, older):
    (tmp_path / "folder.gguf").mkdir()
    (tmp_path / "bare.gguf").write_bytes(builders.gguf_bytes())
    (write_folder(tmp_path / "mute") / "tokenizer.json").unlink()
    assert convert(model, "q4_k").failed_with("Use one of: f16, ")
    assert convert(model, "f16", "--threads", 0).failed_with("threads")
    assert convert(model, to=tmp_path / "config.json").failed_with("must end in .gguf")
    assert convert(model, to=tmp_path / "no" / "a.gguf").failed_with("there is no folder")
    assert convert(model, to=tmp_path / "folder.gguf").failed_with("not a regular file")
    assert convert(model, to=model).failed_with("is the model that is being converted")
    assert convert(tmp_path / "absent.gguf").failed_with("no such file")
    assert convert(tmp_path / "bare.gguf").failed_with("has no tensors")
    assert convert(tmp_path / "mute").failed_with("has no tokenizer.json")


def test_a_read_only_folder_is_refused_before_the_source_is_opened(convert, tmp_path, monkeypatch):
    monkeypatch.setattr("os.access", lambda *_: False)  # No mode bit holds root back.
    assert convert(tmp_path / "absent.gguf").failed_with("is read-only")


def test_a_disk_without_room_is_refused_at_the_start(convert, model, older, monkeypatch):
    nearly_full = shutil.disk_usage(model)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    assert convert(model).failed_with("its disk has 1,000 free")


def test_a_write_that_fails_leaves_nothing(convert, model, out, older):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        outcome = convert(model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert outcome.failed_with(f"Cannot write {out}: file too large")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_nothing(convert, model, out, older, monkeypatch, number):
    update, seen, threads = writing.HiddenBar.update, [], threading.active_count()

    def interrupt(bar, count):
        seen.append(len(list(out.parent.iterdir())))
        if len(seen) == 5:
            signal.raise_signal(number)
        update(bar, count)

    monkeypatch.setattr(writing.HiddenBar, "update", interrupt)
    # A test run in the background starts with some of these ignored.
    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    before = signal.signal(number, usual)
    try:
        assert convert(model).status == 128 + number
    finally:
        assert signal.signal(number, before) is usual
    assert seen == [2] * 5
    assert threading.active_count() <= threads
