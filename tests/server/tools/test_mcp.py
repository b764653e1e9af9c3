"""Listing and calling MCP servers. `running` also checks that each test leaves nothing behind."""

import asyncio
import json
import os
import signal
import sys
import tracemalloc

import pytest

from ferrule.server.tools import mcp_server, transport
from tests.server.tools.mocks import NAMES, SCRIPT, Mock, running, said, until

pytestmark = pytest.mark.anyio


def failed(what):
    return {"error": f"MCP server 'm' {what}."}


async def test_a_server_is_listed_page_by_page_then_stopped_then_started_once(mock, caplog):
    async with running(m=mock.entry()) as client:
        listed = await client.listed()
        await until(lambda: not mock.survivors())
        assert mock.noted("method") == [
            *("initialize", "notifications/initialized"),
            *["tools/list"] * 4,
        ]
        answers = await asyncio.gather(*(client.call("m_echo", n=n) for n in range(20)))
    assert answers == [said(json.dumps({"n": n})) for n in range(20)]
    assert len(mock.noted("started")) == 2
    assert [*listed] == [f"m_{name}" for name in NAMES]
    function = {"name": "m_echo", "description": "Says it back.", "parameters": {"type": "object"}}
    assert listed["m_echo"] == {
        "tool": "m_echo",
        "display_name": "m_echo",
        "type": "mcp",
        "permissions": {"write": False},
        "definition": {"type": "function", "function": function},
    }
    assert listed["m_crash"]["permissions"] == {"write": True}
    assert caplog.messages == []


async def test_a_server_made_with_the_sdk():
    entry = {"command": sys.executable, "args": [str(SCRIPT.with_name("sdk_server.py"))]}
    async with running(sums=entry) as client:
        function = (await client.listed())["sums_add"]["definition"]["function"]
        assert function["description"] == "Adds two numbers."
        assert function["parameters"]["required"] == ["a", "b"]
        assert await client.call("sums_add", a=2, b=40) == said("42")
        assert [*await client.call("sums_add", a="two")] == ["error"]


async def test_the_first_of_a_name_wins(mock, caplog):
    servers = {"get": mock.entry("also=info", "also=b_echo"), "get_b": mock.entry()}
    async with running("get_info", **servers) as client:
        assert (await client.listed())["get_info"]["type"] == "server"
        assert await client.call("get_b_echo") == {
            "error": "MCP server 'get' failed: Unknown tool (error -32602)."
        }
        assert await client.call("get_b_release") == said("released")
    assert caplog.messages == [
        "MCP server 'get': 'get_info' is skipped: the name is taken.",
        "MCP server 'get_b': 'get_b_echo' is skipped: the name is taken.",
    ]


async def test_servers_that_fail_to_start_do_not_block_the_rest(mock, tmp_path, caplog):
    (tmp_path / "exits.broken").touch()
    causes = {
        "absent": ({"command": str(tmp_path / "absent")}, "No such file"),
        "homeless": (mock.entry(cwd=str(tmp_path / "nowhere")), "nowhere"),
        "nul": (mock.entry("\0"), "null byte"),
        "exits": (Mock(tmp_path / "exits").entry(), "status was 1, and its standard error ended"),
        "ancient": (mock.entry("ancient"), "1999-01-01"),
        "schemaless": (mock.entry("schemaless"), "tools.0.inputSchema"),
        "endless": (mock.entry("endless"), "over 1,024 tools"),
    }
    servers = {name: entry for name, (entry, _) in causes.items()}
    async with running(**servers, m=mock.entry()) as client:
        assert [*await client.listed()] == [f"m_{name}" for name in NAMES]
        assert await client.call("m_echo") == said("{}")
        await until(lambda: len(caplog.messages) == len(causes))
    warnings = {message.split("'")[1]: message for message in caplog.messages}
    for name, (_, cause) in causes.items():
        assert cause in warnings[name]


async def test_the_warm_up_has_a_cap(mock, monkeypatch, caplog):
    monkeypatch.setattr(mcp_server, "START_SECONDS", 0.4)
    servers = {"mute": mock.entry("mute"), "pages": mock.entry("endless", "empty")}
    async with running("get_info", **servers) as client:
        assert [*await client.listed()] == ["get_info"]
        await until(lambda: len(caplog.messages) == 2)
    assert all("not ready within 0.4 s" in message for message in caplog.messages)


async def test_the_environment_is_overlaid_and_lacks_the_api_key(mock, tmp_path, monkeypatch):
    for name in ("FERRULE_API_KEY", "KEPT", "REPLACED"):
        monkeypatch.setenv(name, "outer")
    async with running(m=mock.entry(env={"REPLACED": "ïnner"}, cwd=str(tmp_path))) as client:
        seen = json.loads((await client.call("m_whereabouts"))["plain_text_response"])
    assert (seen["env"]["KEPT"], seen["env"]["REPLACED"]) == ("outer", "ïnner")
    assert "FERRULE_API_KEY" not in seen["env"]
    assert seen["cwd"] == str(tmp_path.resolve())


async def test_arguments_and_results_of_every_kind(mock):
    def text(words):
        return {"type": "text", "text": words}

    others = [
        {"type": "image", "data": "AAAA", "mimeType": "image/png"},
        {"type": "resource", "resource": {"uri": "file:///a", "text": "inside"}},
        {"type": "resource", "resource": {"uri": "file:///b", "blob": "AAAA"}},
        {"type": "resource_link", "uri": "file:///c", "name": "c"},
    ]
    worded = "[image left out: image/png]\ninside\n[resource: file:///b]\n[resource: file:///c]"
    cases = [
        ({"content": []}, said("")),
        ({"content": [text("a"), text("b")]}, said("a\nb")),
        ({"content": others}, said(worded)),
        ({"content": [], "structuredContent": {"error": "é"}}, said('{"error": "é"}')),
        ({"content": [text("1")], "structuredContent": {"result": 1}}, said("1")),
        ({"content": [text("No.")], "isError": True}, {"error": "No."}),
        ({"content": [], "isError": True}, {"error": "The tool failed, and did not say why."}),
    ]
    arguments = {"none": None, "deep": [{"none": None}], "long": "line\n\u2028🙂" * 50_000}
    async with running(m=mock.entry()) as client:
        for result, answer in cases:
            assert await client.call("m_give", result=result) == answer
        broken = await client.call("m_give", result={"content": 7})
        assert "breaks the protocol, at content" in broken["error"]
        assert await client.call("m_refuse") == failed("failed: Out of paper (error -32603)")
        assert await client.call("m_echo", **arguments) == said(json.dumps(arguments))


async def test_a_timeout_fails_that_call_only_and_tells_the_server(mock):
    async with running(m=mock.entry(timeout_ms=1000)) as client:
        assert await client.call("m_hold") == failed("timed out after 1,000 ms")
        assert await client.call("m_release") == said("released")  # And not "late".
    assert mock.cancelled() == mock.noted("held") != []
    assert len(mock.noted("started")) == 2


async def test_a_slow_call_holds_up_no_other(mock):
    async with running(m=mock.entry()) as client:
        slow = asyncio.create_task(client.call("m_hold"))
        await until(lambda: mock.noted("held"))
        assert await client.call("m_release") == said("released")
        assert await slow == said("late")


async def test_a_server_that_stops_reading_costs_bounded_memory_and_recovers(mock, monkeypatch):
    monkeypatch.setattr(transport, "MAX_UNSENT", 2**20)
    async with running(m=mock.entry(timeout_ms=1000)) as client:
        await client.call("m_echo")
        pid = mock.noted("started")[-1]
        os.kill(pid, signal.SIGSTOP)
        assert await client.call("m_echo", pad="x" * 2**21) == failed("timed out after 1,000 ms")
        assert await client.call("m_echo") == failed("is not taking calls")
        os.kill(pid, signal.SIGCONT)
        await until(mock.cancelled)
        assert await client.call("m_echo") == said("{}")
        assert mock.survivors() == [pid]


async def test_malformed_lines_are_skipped_with_one_warning(mock, caplog):
    async with running(m=mock.entry()) as client:
        assert await client.call("m_garble") == said("caf\ufffd \ud83d")
        assert await client.call("m_echo") == said("{}")
    assert caplog.messages == [
        "MCP server 'm' wrote a line that is not JSON-RPC. Such lines are skipped."
    ]
    assert len(mock.noted("started")) == 2


async def test_floods_on_both_outputs_take_bounded_memory(mock, caplog):
    async with running(m=mock.entry()) as client:
        assert await client.call("m_flood", pings=500) == said("dry")  # The first has id 0.
        tracemalloc.start()
        try:
            answer = await client.call("m_flood", mebibytes=48, notifications=4000)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert answer == said("dry")
    assert peak < 1.5 * transport.MAX_LINE
    assert caplog.messages == [
        "MCP server 'm' wrote a line of over 16,777,216 bytes. Such lines are skipped."
    ]


@pytest.mark.parametrize("quirks", [(), ("grandchild",)])
async def test_a_crash_fails_the_calls_in_flight_and_the_next_respawns(
    mock, quirks, as_init, caplog
):
    async with running(m=mock.entry(*quirks)) as client:
        held = asyncio.create_task(client.call("m_hold"))
        await until(lambda: mock.noted("held"))
        assert await client.call("m_crash") == await held == failed("stopped unexpectedly")
        assert await client.call("m_crash", answers=True) == said("farewell")
        await until(lambda: len(caplog.messages) == 2)
        assert mock.survivors() == []
        assert await client.call("m_echo") == said("{}")
    assert len(mock.noted("started")) == 4
    assert caplog.messages[0] == (
        "MCP server 'm' stopped unexpectedly. Its exit status was 3, "
        "and its standard error ended with 'the last straw'."
    )


async def test_a_server_that_closes_its_input_is_replaced(mock, short_grace):
    async with running(m=mock.entry()) as client:
        assert await client.call("m_deafen") == said("deaf")
        assert await client.call("m_echo") == failed("stopped unexpectedly")  # And no SIGPIPE.
        assert await client.call("m_echo") == said("{}")


async def test_a_failed_start_has_a_cooldown(mock, monkeypatch):
    monkeypatch.setattr(mcp_server, "COOLDOWN_SECONDS", 600)
    broken = mock.journal.with_suffix(".broken")
    async with running(m=mock.entry()) as client:
        await client.listed()
        broken.touch()
        refusal = failed("could not start: it closed the connection")
        assert await client.call("m_echo") == refusal
        broken.unlink()
        await until(lambda: not mock.survivors())
        assert [await client.call("m_echo") for _ in range(5)] == [refusal] * 5
    assert len(mock.noted("started")) == 2


async def test_after_the_cooldown_a_call_starts_it_again(mock, monkeypatch):
    monkeypatch.setattr(mcp_server, "COOLDOWN_SECONDS", 0.05)
    broken = mock.journal.with_suffix(".broken")
    async with running(m=mock.entry()) as client:
        await client.listed()
        broken.touch()
        refusal = await client.call("m_echo")
        broken.unlink()
        while (answer := await client.call("m_echo")) == refusal:
            await asyncio.sleep(0.01)
    assert answer == said("{}")


@pytest.mark.parametrize("quirks", [(), ("grandchild",), ("grandchild", "stubborn")])
async def test_shutdown_answers_a_call_in_flight_and_leaves_nothing(
    mock, quirks, as_init, short_grace
):
    async with running(m=mock.entry(*quirks)) as client:
        held = asyncio.create_task(client.call("m_hold"))
        await until(lambda: mock.noted("held"))
    assert await held == failed("was stopped, as Ferrule is shutting down")
    assert mock.survivors() == []


async def test_shutdown_during_the_warm_up(mock):
    async with running(m=mock.entry("mute")) as client:
        listing = asyncio.create_task(client.listed())
        await until(lambda: mock.noted("method"))
    assert await listing == {}
    assert mock.noted("closed") == mock.noted("started")  # It was asked before being signalled.
