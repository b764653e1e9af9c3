"""The tools of a real `ferrule serve` process."""

import contextlib
import json
import subprocess
import sys

import psutil
import pytest

from tests.server.servers import KEY, Server, serving
from tests.server.tools.mocks import NAMES, Mock, said, wait_until

SERVE = [sys.executable, "-m", "ferrule", "serve", "--port", "0"]
HOLD = {"tool": "m_hold"}


def config(**servers):
    return json.dumps({"mcpServers": servers})


def is_running(process):
    """An orphan's zombie is for init to reap, in its own time."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return Mock(tmp_path_factory.mktemp("mcp") / "journal")


@pytest.fixture(scope="module")
def server(path, shared):
    file = shared.journal.with_name("mcp.json")
    file.write_text(config(m=shared.entry()))
    flags = ["--tools", "all", "--cors-origins", "*", "--mcp-servers-config", file]
    with serving(path, *flags, "--mcp-servers-json", config(n=shared.entry())) as server:
        yield server
    assert shared.survivors() == []


def test_all_three_flags_add_tools(server):
    status, listed = server.call("/tools")
    names = ["get_info", "get_datetime", *(f"{each}_{name}" for each in "mn" for name in NAMES)]
    assert (status, [entry["tool"] for entry in listed]) == (200, names)
    assert server.call("/tools", {"tool": "n_echo", "params": {"a": 1}}) == (200, said('{"a": 1}'))
    assert [*server.call("/tools", {"tool": "get_info", "params": None})[1]] == ["os", "cwd"]


@pytest.mark.parametrize(
    ("body", "status", "field"),
    [
        (b"{", 400, None),
        ({}, 400, "tool"),
        ({"tool": "m_echo", "params": "{}"}, 400, "params"),
        ({"tool": "m_echo", "stream": True}, 400, "stream"),
        ({"tool": "echo"}, 404, "tool"),
    ],
)
def test_a_bad_request_is_refused(server, body, status, field):
    got, answer = server.call("/tools", body)
    assert (got, answer["error"]["param"]) == (status, field)


@pytest.mark.parametrize("body", [None, {"tool": "m_echo"}])
@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"x-api-key": KEY, "origin": "http://other.example"}, 403),
        ({"x-api-key": KEY, "origin": "http://localhost:1"}, 403),
        ({"x-api-key": KEY, "origin": "null"}, 403),
        ({"x-api-key": KEY, "host": "other.example"}, 403),
        ({"x-api-key": KEY, "host": "localhost:1", "origin": "http://localhost:1"}, 200),
    ],
)
def test_tools_are_for_the_own_origin_alone_whatever_cors_allows(server, body, headers, status):
    assert server.call("/tools", body, headers)[0] == status


def test_a_client_that_leaves_cancels_its_call(server, shared):
    with contextlib.closing(server.send("/tools", HOLD)):
        wait_until(lambda: shared.noted("held"))
    wait_until(shared.cancelled)
    assert shared.cancelled() == shared.noted("held")
    assert server.call("/tools", {"tool": "m_release"}) == (200, said("released"))


def test_tools_off_loopback_need_a_key(path):
    command = [*SERVE, path, "--tools", "all", "--host", "0.0.0.0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "need an --api-key" in done.stderr


def test_sigterm_ends_a_call_in_flight_and_all_descendants(path, mock):
    entry = mock.entry("grandchild", timeout_ms=600_000)
    with serving(path, "--mcp-servers-json", config(m=entry)) as server:
        connection = server.send("/tools", HOLD)
        wait_until(lambda: mock.noted("held"))
        descendants = psutil.Process(server.process.pid).children(recursive=True)
    with contextlib.closing(connection):
        assert "shutting down" in json.load(connection.getresponse())["error"]
    assert set(mock.noted("descendant")[-1:]) < {each.pid for each in descendants}
    assert not any(map(is_running, descendants))


def test_nothing_outlives_a_server_that_is_killed_and_health_waits_for_no_warm_up(path, mock):
    entry = mock.entry("mute", "grandchild", "stubborn")
    command = [*SERVE, path, "--backend", "cpu", "--mcp-servers-json", config(m=entry)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = Server.started(process)
            wait_until(lambda: mock.noted("method"))
            assert (server.call("/health")[0], mock.noted("closed")) == (200, [])
            descendants = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    assert {*mock.noted("started"), *mock.noted("descendant")} < {each.pid for each in descendants}
    wait_until(lambda: not any(map(is_running, descendants)))
