"""States in files: whole on any backend, and refused if they are another model's or damaged."""

import json
import random
import zipfile

import numpy as np
import pytest

from ferrule import FerruleError, InputError, runtime
from tests.engine.families import FAMILIES, SEEDED, family, load, logits_seen
from tests.engine.steps import held
from tests.models.tiny import random_ids, write_llama

IDS, SHORT = random_ids(100), {"max_tokens": 4, **SEEDED}


@pytest.fixture
def saved(tmp_path):
    with load("attention") as model:
        model.save_state(path := tmp_path / "state", IDS)
    return path


@pytest.mark.parametrize(
    "options",
    [{}, {"kv_type": "q8_0"}, {"backend": "meta", "devices": ["cpu"] * 2}, {"draft": True}],
    ids=str,
)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_round_trip_changes_no_bit(name, options, tmp_path):
    options = {"draft": family(name), "back_off": False} if "draft" in options else options
    with logits_seen() as seen:
        with load(name, **options) as model:
            expected = model.generate(IDS, **SHORT)
            model.save_state(tmp_path / "state", IDS)
        with load(name, prefill_chunk=9, context=128, **options) as model:
            model.generate(random_ids(50, 1), **SHORT)  # So that it gets other pages.
            assert model.restore_state(tmp_path / "state") == IDS
            result = model.generate(IDS, **SHORT)
            assert not held(model)
    assert (result.tokens, result.stats.cached_tokens) == (expected.tokens, 96)
    assert result.stats.accepted == expected.stats.accepted
    assert {len(rows) for rows in seen.values()} == {1}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_state_from_the_middle_of_what_is_cached(name, tmp_path):
    with load(name) as model:
        model.generate(random_ids(300), **SHORT)
        model.save_state(tmp_path / "state", IDS)
    with load(name) as model:
        model.restore_state(tmp_path / "state")
        assert model.generate(IDS, **SHORT).stats.cached_tokens == 96


def test_a_text_shorter_than_a_page(tmp_path):
    with load("recurrent") as model:
        model.save_state(str(tmp_path / "state"), "Hi")
        assert model.detokenize(model.restore_state(str(tmp_path / "state"))) == "Hi"


def test_the_format_of_version_1(saved):
    """A later release must go on reading this."""
    with zipfile.ZipFile(saved) as archive:
        header = json.loads(archive.read("state.json"))
        sizes = {member.filename: member.file_size for member in archive.infolist()[1:]}
    assert len(header.pop("model")) == 64
    common = {"format": "ferrule-state", "version": 1, "kv_type": "f16", "drafter": None}
    assert header == {**common, "tokens": IDS}
    assert sizes == {f"{pool}.{at}": 96 * 32 * 2 for pool in ("keys", "values") for at in (0, 1)}


@pytest.mark.parametrize(
    "change",
    [
        {"tensors": {"blk.1.ffn_norm.weight": np.ones(64, "f4")}},
        {"metadata": {"llama.rope.freq_base": 500.0}},
    ],
)
def test_another_model_is_refused(saved, tmp_path, change):
    other = write_llama(tmp_path / "other.gguf", ("q8_0",), **change)
    with runtime.load(other, "cpu") as model, pytest.raises(InputError, match="another model"):
        model.restore_state(saved)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_type": "f32"}, "loaded with kv_type='f16'"),
        ({"context": 64}, "100 tokens and the context holds 64"),
        ({"prefix_cache": False}, "24,576 bytes of the prefix cache, whose limit is 0"),
        ({"draft": "attention"}, "without this drafter"),
    ],
)
def test_a_model_that_is_loaded_otherwise(saved, options, cause):
    options = {"draft": family("attention")} if "draft" in options else options
    with load("attention", **options) as model, pytest.raises(InputError, match=cause):
        model.restore_state(saved)


def test_damage_is_refused_or_harmless(saved):
    whole, order = saved.read_bytes(), random.Random(0)
    places = [
        *range(120),
        *range(len(whole) - 330, len(whole)),
        *order.sample(range(len(whole)), 60),
    ]
    flips = [whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in places]
    refused = 0
    with load("attention") as model, logits_seen() as seen:
        model.generate(IDS, max_tokens=1)
        for damaged in (b"", whole[:100], whole[:-1], whole[1000:], *flips):
            assert not held(model)
            saved.write_bytes(damaged)
            try:
                assert model.restore_state(saved) == IDS
            except InputError as error:
                refused += 1
                assert "damaged" in str(error) and not held(model, prefixes=True)
            else:  # Such as in a date.
                assert model.generate(IDS, max_tokens=1).stats.cached_tokens == 96
    assert refused > 200 and len(seen[tuple(IDS)]) == 1


def test_a_later_version_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "state", "w") as archive:
        archive.writestr("state.json", json.dumps({"format": "ferrule-state", "version": 2}))
    with load("attention") as model, pytest.raises(InputError, match="version 2"):
        model.restore_state(tmp_path / "state")


def test_saving_loses_nothing(saved, tmp_path, monkeypatch):
    before, notes = saved.read_bytes(), tmp_path / "notes.txt"
    notes.write_text("Not a state.")
    with load("attention") as model:
        for path, cause in [
            (notes, "left as it is"),
            (tmp_path, "left as it is"),
            (tmp_path / "no" / "state", "no such file"),
            (None, "must name a file"),
        ]:
            with pytest.raises(InputError, match=cause):
                model.save_state(path, IDS)
        with pytest.raises(InputError, match="Cannot read"):
            model.restore_state(tmp_path / "absent")
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(model._engine.scheduler, "read_state", lambda *_: 1 / 0)
            model.save_state(saved, IDS[:70])
        assert saved.read_bytes() == before and {*tmp_path.iterdir()} == {saved, notes}
        model.save_state(saved, IDS[:70])
        assert model.restore_state(saved) == IDS[:70]
    with pytest.raises(FerruleError, match="closed"):
        model.restore_state(saved)
