import platform
import threading
from datetime import datetime
from pathlib import Path

import pytest

from ferrule.errors import InputError
from ferrule.server import tools
from ferrule.server.tools import builtin
from tests.server.tools.mocks import running

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("names", "offered"),
    [
        ([], []),
        (["get_datetime", "get_datetime"], ["get_datetime"]),
        (["all"], ["get_info", "get_datetime"]),
    ],
)
async def test_only_the_chosen_are_offered(names, offered):
    async with running(*names) as client:
        listed = await client.listed()
    assert [*listed] == offered
    for name, entry in listed.items():
        assert (entry["type"], entry["permissions"]) == ("server", {"write": False})
        assert entry["definition"]["function"]["name"] == name


def test_an_unknown_name_is_an_error_even_beside_all():
    with pytest.raises(InputError, match="get_info, get_datetime or all, not 'read_file'"):
        tools.routes(["all", "read_file"], [])


async def test_info():
    async with running("get_info") as client:
        assert await client.call("get_info") == {"os": platform.platform(), "cwd": str(Path.cwd())}


async def test_a_failed_probe_is_unknown(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    async with running("get_info") as client:
        answer = await client.call("get_info")
    assert answer == {"os": platform.platform(), "cwd": "unknown"}


async def test_a_slow_probe_is_unknown(monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(builtin, "PROBE_SECONDS", 0.05)
    monkeypatch.setattr(platform, "platform", lambda: over.wait(60) and "late")
    async with running("get_info") as client:
        answer = await client.call("get_info")
    over.set()
    assert answer["os"] == "unknown"


async def test_datetime_has_the_offset_and_the_weekday():
    before = datetime.now().astimezone().replace(microsecond=0)
    async with running("get_datetime") as client:
        answer = await client.call("get_datetime")
    told = datetime.fromisoformat(answer["datetime"])
    assert before <= told <= datetime.now().astimezone()
    assert (answer["weekday"], answer["timezone"]) == (f"{told:%A}", before.tzname())
