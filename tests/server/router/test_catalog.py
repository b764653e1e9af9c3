import os

import pytest
from huggingface_hub import constants

from ferrule.server.router import Entry, find_models
from ferrule.server.router.catalog import modalities
from tests.models.tiny import write_llama


def test_which_files_are_models_and_what_they_are_called(tmp_path):
    models = {
        "plain": "plain.gguf",
        "Loud v1.5": "Loud v1.5.GGUF",
        "odd??": os.fsdecode(b"odd\xff\n.gguf"),
        "split": "split-00001-of-00002.gguf",
        "seeing": "seeing/seeing-Q4_0.gguf",
        "plain/other": "plain/other.gguf",
        "two/q4": "two/q4.gguf",
        "two/q8": "two/q8.gguf",
        "owner/repo": "owner/repo/big-00001-of-00002.gguf",
    }
    others = ["split-00002-of-00002.gguf", "owner/repo/big-00002-of-00002.gguf", "notes.txt"]
    others += ["mmproj-f16.gguf", "seeing/mmproj-F16.gguf", "._plain.gguf", ".cache/old.gguf"]
    for name in [*models.values(), *others, "raw/config.json", "raw/model.safetensors"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "two/loop").symlink_to(tmp_path)
    (tmp_path / "linked").symlink_to(tmp_path / "seeing")
    models |= {"raw": "raw", "linked": "linked/seeing-Q4_0.gguf"}
    assert find_models(tmp_path) == {name: tmp_path / file for name, file in models.items()}


@pytest.mark.parametrize(("causal", "output"), [(None, "text"), (False, "embeddings")])
def test_modalities_are_read_once_the_file_is_there(tmp_path, causal, output):
    entry = Entry(str(tmp_path / "model.gguf"))
    assert modalities(entry)["output_modalities"] == ["text"]
    write_llama(entry.source, metadata={"llama.attention.causal": causal})
    assert modalities(entry) == {"input_modalities": ["text"], "output_modalities": [output]}


def test_modalities_of_a_model_on_the_hub_come_from_its_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    entry = Entry("owner/embedder:Q8_0")
    assert modalities(entry)["output_modalities"] == ["text"]
    repo, commit = tmp_path / "models--owner--embedder", "0" * 40
    (repo / "snapshots" / commit).mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    file = repo / "snapshots" / commit / "embedder-Q8_0.gguf"
    write_llama(file, metadata={"llama.attention.causal": False})
    assert modalities(entry)["output_modalities"] == ["embeddings"]
