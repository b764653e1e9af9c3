"""Saving, restoring and erasing slots, and what a request may take from the cache."""

import pytest

from tests.models.tiny import random_ids
from tests.server.servers import LETTERS, serving

BODY = {"prompt": random_ids(100), "n_predict": 8, "seed": 1, "logit_bias": LETTERS}


def answer(server, **change):
    _, found = server.call("/completion", BODY | change)
    return found["content"], found["tokens_cached"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("slots")


@pytest.fixture(scope="module")
def saving(path, folder):
    with serving(path, "-np", 2, "--slot-save-path", folder) as server:
        yield server


def test_a_saved_slot_is_a_hit_in_another_process(path, folder, saving):
    with serving(path, "-np", 2, "--slot-save-path", folder) as first:
        text, _ = answer(first, id_slot=1)
        assert [slot["n_tokens"] for slot in first.call("/slots")[1]] == [0, 108]
        _, saved = first.call("/slots/1?action=save", {"filename": "é 1.bin"})
    size = (folder / "é 1.bin").stat().st_size
    assert (saved["id_slot"], saved["n_saved"], saved["n_written"]) == (1, 108, size)
    _, restored = saving.call("/slots/0?action=restore", {"filename": "é 1.bin"})
    assert (restored["id_slot"], restored["n_restored"], restored["n_read"]) == (0, 108, size)
    assert answer(saving, id_slot=0) == (text, 96)
    assert answer(saving, id_slot=0, cache_prompt=False) == (text, 0)
    assert saving.call("/slots/0?action=erase", b"") == (200, {"id_slot": 0, "n_erased": 108})
    assert saving.metric("cache_held_bytes") == saving.metric("cache_kept_bytes") == 0
    assert answer(saving) == (text, 0)


def test_erasing_spares_what_another_slot_shares(saving):
    shared = random_ids(64, seed=1)
    prompts = [shared + random_ids(40, seed) for seed in (2, 3)]
    for slot, prompt in enumerate(prompts):
        answer(saving, prompt=prompt, id_slot=slot)
    saving.call("/slots/0?action=erase", b"")
    assert [answer(saving, prompt=prompt)[1] for prompt in prompts] == [64, 96]


@pytest.mark.parametrize("action", ["save", "restore"])
@pytest.mark.parametrize("name", ["", ".", "..", "../a", "/a", "a/b", "a\\b", "a\0", "a" * 201])
def test_a_name_cannot_leave_the_folder(saving, action, name):
    status, found = saving.call(f"/slots/0?action={action}", {"filename": name})
    assert (status, found["error"]["param"]) == (400, "filename")


def test_what_else_is_refused(server, saving, folder):
    (folder / "damaged").write_bytes(b"PK")
    (folder / "folder").mkdir()
    answer(saving, id_slot=0)
    saving.call("/slots/1?action=erase", b"")
    for target, route, name, named in [
        (saving, "0?action=restore", "absent", "absent"),
        (saving, "0?action=restore", "damaged", "damaged"),
        (saving, "0?action=save", "folder", "folder"),
        (saving, "1?action=save", "a", "empty"),
        (saving, "2?action=save", "a", "id_slot"),
        (saving, "0", "a", "action"),
        (server, "0?action=save", "a", "--slot-save-path"),
    ]:
        status, found = target.call(f"/slots/{route}", {"filename": name})
        assert status == 400 and named in found["error"]["message"], found


def test_a_requests_slot_wraps(saving):
    answer(saving, prompt=[1, 2], id_slot=3)
    assert saving.call("/slots")[1][1]["n_tokens"] == 10
