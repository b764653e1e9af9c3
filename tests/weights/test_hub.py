import logging
import shutil
import warnings
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from ferrule.errors import InputError, ModelError
from ferrule.weights import open_checkpoint
from tests.weights.builders import gguf_bytes, shard_bytes, write_folder, write_json


class FakeHub:
    """Serves the folder `remote` as acme/tiny, into a cache laid out as the real one is."""

    def __init__(self, root):
        self.remote = root / "remote"
        self.remote.mkdir()
        self.local = root / "hub" / "models--acme--tiny"
        self.online = True
        self.drops = None
        self.requests = 0
        self.fetched = []

    def add(self, *names):
        for name in names:
            (self.remote / name).write_bytes(gguf_bytes())

    def model_info(self, repo, *, timeout):
        self.requests += 1
        if not self.online:
            raise ConnectionError("no route")
        logging.getLogger("huggingface_hub.utils._http").warning("Please log in.")
        warnings.warn("Symlinks are off.", stacklevel=1)
        files = (path for path in self.remote.rglob("*") if path.is_file())
        siblings = [{"rfilename": str(path.relative_to(self.remote))} for path in files]
        return huggingface_hub.ModelInfo(id=repo, siblings=siblings)

    def hf_hub_download(self, repo, name, *, tqdm_class):
        if name == self.drops:
            raise ConnectionError("connection reset")
        self.fetched.append(name)
        target = self.local / "snapshots" / "abc" / name
        target.parent.mkdir(parents=True, exist_ok=True)
        (self.local / "refs").mkdir(exist_ok=True)
        (self.local / "refs" / "main").write_text("abc")
        with tqdm_class(desc=name, total=1, disable=None, name="huggingface_hub.http_get") as bar:
            shutil.copy(self.remote / name, target)
            bar.update(1)
        return str(target)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    fake = FakeHub(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "model_info", fake.model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake.hf_hub_download)
    return fake


GGUFS = [
    "tiny-Q4_K_M.gguf",
    "tiny.q8_0.gguf",
    "tiny-Q6_K.gguf",
    "tiny-Q6_K_L.gguf",
    "tiny-Q4_K_XL.gguf",
    "tiny-UD-Q4_K_XL.gguf",
    "tiny-BF16.gguf",
    "tiny-long-f16.gguf",
    "mmproj-F16.gguf",
]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("", "tiny-Q4_K_M.gguf"),
        (":Q8_0", "tiny.q8_0.gguf"),
        (":q6_k", "tiny-Q6_K.gguf"),
        (":F16", "tiny-long-f16.gguf"),
        (":Q4_K_XL", "tiny-Q4_K_XL.gguf"),
        (":UD-Q4_K_XL", "tiny-UD-Q4_K_XL.gguf"),
    ],
)
def test_a_tag_fetches_one_file_once(hub, tag, file):
    hub.add(*GGUFS)
    for _ in range(2):
        assert open_checkpoint(f"acme/tiny{tag}").path.name == file
    assert (hub.fetched, hub.requests) == ([file], 1)


def test_a_downloaded_file_does_not_stand_in_for_another(hub):
    hub.add(*GGUFS)
    open_checkpoint("acme/tiny:UD-Q4_K_XL")
    assert open_checkpoint("acme/tiny").path.name == "tiny-Q4_K_M.gguf"
    assert open_checkpoint("acme/tiny:Q4_K_XL").path.name == "tiny-Q4_K_XL.gguf"


def test_an_unknown_tag_lists_the_known(hub):
    hub.add("tiny-Q8_0.gguf", "tiny-IQ4_NL.gguf", "tiny-NVFP4.gguf", "mmproj-F16.gguf")
    with pytest.raises(ModelError, match=r"tagged Q2_K.*: IQ4_NL, NVFP4, Q8_0\.$"):
        open_checkpoint("acme/tiny:Q2_K")
    with pytest.raises(ModelError, match="tagged Q4_K_M"):
        open_checkpoint("acme/tiny")


def test_an_interrupted_set_of_shards_is_completed(hub):
    (hub.remote / "Q8_0").mkdir()
    names = [f"Q8_0/tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    for index, name in enumerate(names):
        (hub.remote / name).write_bytes(shard_bytes(index, 2))
    hub.drops = names[1]
    with pytest.raises(ModelError, match="connection reset"):
        open_checkpoint("acme/tiny:q8_0")
    hub.drops = None
    assert list(open_checkpoint("acme/tiny:q8_0").tensors) == ["t0", "t1"]


def test_the_only_gguf_needs_no_tag_even_offline(hub):
    hub.add("tiny-Q8_0.gguf")
    path = open_checkpoint("acme/tiny").path
    hub.online = False
    assert open_checkpoint("acme/tiny").path == path
    with pytest.raises(ModelError, match="no route"):
        open_checkpoint("acme/tiny:Q4_0")


@pytest.mark.parametrize("shards", [1, 2])
def test_safetensors_fetch_only_what_is_needed(hub, shards):
    needed = sorted(path.name for path in write_folder(hub.remote, shards=shards).iterdir())
    hub.add("README.md", "pytorch_model.bin", "consolidated.safetensors")
    for _ in range(2):
        assert open_checkpoint("acme/tiny").metadata["general.name"] == "tiny"
    assert (sorted(hub.fetched), hub.requests) == (needed, 1)


def test_quantizing_asks_for_safetensors(hub):
    hub.add("tiny-Q4_K_M.gguf")
    for source in ("acme/tiny", "acme/tiny:Q4_K_M"):
        with pytest.raises(InputError, match="only to safetensors"):
            open_checkpoint(source, quantize="q8_0")
    assert not hub.fetched
    write_folder(hub.remote)
    assert open_checkpoint("acme/tiny", quantize="q8_0").file_type == "Q8_0"


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    write_folder(hub.remote, model_type="mamba")
    with pytest.raises(ModelError, match="mamba"):
        open_checkpoint("acme/tiny")
    assert hub.fetched == ["config.json"]


def test_a_local_path_wins(hub):
    write_folder(Path("acme/tiny"))
    assert (open_checkpoint("acme/tiny").path, hub.requests) == (Path("acme/tiny"), 0)


@pytest.mark.parametrize(
    "source", ["tiny", "models/tiny.gguf", "./acme/tiny", "/acme/tiny", "a/b/c", "remote/tiny"]
)
def test_a_mistyped_path_does_not_go_to_the_hub(hub, source):
    with pytest.raises(ModelError, match="no such file"):
        open_checkpoint(source)
    assert hub.requests == 0


def test_silent_without_progress(hub, capfd, caplog, recwarn):
    hub.add("tiny-Q4_K_M.gguf")
    level = logging.getLogger("huggingface_hub").level
    open_checkpoint("acme/tiny")
    assert capfd.readouterr() == ("", "")
    assert not caplog.records and not recwarn.list
    assert logging.getLogger("huggingface_hub").level == level


@pytest.mark.filterwarnings("ignore:Symlinks")
def test_progress_goes_to_standard_error(hub, capfd):
    hub.add("tiny-Q4_K_M.gguf")
    open_checkpoint("acme/tiny", progress=True)
    out, err = capfd.readouterr()
    assert not out and "tiny-Q4_K_M.gguf: 100%" in err


def test_pooling_is_fetched_for_an_embedding_model_that_transformers_downloaded(hub):
    write_folder(hub.remote, architectures=["LlamaModel"])
    open_checkpoint("acme/tiny")
    write_json(hub.remote / "modules.json", [{"type": "models.Pooling", "path": "1_Pooling"}])
    (hub.remote / "1_Pooling").mkdir()
    write_json(hub.remote / "1_Pooling" / "config.json", {"pooling_mode": "cls"})
    for _ in range(2):
        assert open_checkpoint("acme/tiny").metadata["llama.pooling_type"] == 2
    assert hub.requests == 2


@pytest.mark.parametrize("head", ["mtp", "eagle3", "dflash", "dspark"])
def test_a_drafting_head_is_not_taken_for_the_model(hub, head):
    hub.add("tiny-instruct-Q8_0.gguf", f"{head}-t-Q8_0.gguf")
    for name in ("acme/tiny", "acme/tiny:Q8_0"):
        assert open_checkpoint(name).path.name == "tiny-instruct-Q8_0.gguf"


def test_a_projector_comes_with_its_model_unless_it_is_switched_off(hub):
    hub.add("tiny-Q4_K_M.gguf", "mmproj-Q8_0.gguf", "mmproj-tiny-f16.gguf", "mmproj-F32.gguf")
    assert open_checkpoint("acme/tiny", mmproj=None).companion.name == "mmproj-tiny-f16.gguf"
    assert hub.fetched == ["mmproj-tiny-f16.gguf", "tiny-Q4_K_M.gguf"]
    shutil.rmtree(hub.local)
    assert open_checkpoint("acme/tiny", mmproj=False).companion is None
    assert open_checkpoint("acme/tiny", mmproj=None).companion is None
    assert open_checkpoint("acme/tiny", mmproj=True).companion.name == "mmproj-tiny-f16.gguf"
    hub.online = False
    assert open_checkpoint("acme/tiny", mmproj=True).companion.name == "mmproj-tiny-f16.gguf"
