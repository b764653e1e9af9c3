import json
import socket
import threading
import time

import pytest
import uvicorn
from mcp.server.mcpserver import MCPServer
from playwright.sync_api import expect
from starlette.middleware.cors import CORSMiddleware

from tests.server.page.mocks import PATIENCE


def served(name):
    definition = {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
    return {"tool": name, "permissions": {"write": True}, "definition": definition}


def offered(completion):
    return [tool["function"]["name"] for tool in completion.body.get("tools", [])]


def results(completion):
    return [content for role, content in completion.turns if role == "tool"]


def add_server(tab, name, url):
    tab.button("Add a server").click()
    cards = tab.page.get_by_role("form", name="MCP server")
    card = cards.nth(cards.count() - 1)
    card.get_by_label("Name").fill(name)
    card.get_by_label("URL").fill(url)
    return card


@pytest.fixture
def official():
    """The URL of a server made with the official SDK."""
    server = MCPServer("sums", log_level="ERROR")

    @server.tool()
    def add(a: int, b: int) -> int:
        return a + b

    every = {name: ["*"] for name in ("allow_methods", "allow_headers", "expose_headers")}
    app = CORSMiddleware(server.streamable_http_app(), allow_origins=["*"], **every)
    runner = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=runner.run, args=([listener],), daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        thread.start()
        yield url
        runner.should_exit = True
        thread.join()


def test_a_tool_runs_only_once_it_is_allowed(front, visit):
    front.answers["/tools"] = [served("weather"), served("get_datetime")]
    tab = visit()
    asked = tab.send("Hi")
    assert offered(asked) == ["weather", "get_datetime"]
    calls = [("weather", '{"city": "Oslo"}'), ("weather", '{"city": "Rome"}')]
    asked.call(*calls, ("get_datetime", "{}"), ("unknown", "{}"), ("weather", '{"cut'))
    expect(tab.last).to_contain_text("Run it on the server, where it may change things?")
    tab.prompt.press("Enter")
    tab.button("Deny").click()
    expect(tab.last).to_contain_text("Denied")
    tab.button("Allow").evaluate("(x) => x.dispatchEvent(new MouseEvent('click', { detail: 2 }))")
    expect(tab.button("Allow")).to_be_visible()
    assert not front.tool_runs
    tab.button("Allow").click()
    expect(tab.last).to_contain_text("Run it in this browser?")
    tab.button("Allow").click()

    asked = front.asked()
    assert front.tool_runs == [{"tool": "weather", "params": {"city": "Rome"}}]
    denied, sunny, clock, unknown = results(asked)
    assert ("not allow" in denied, sunny, unknown) == (True, "Sunny.", "There is no such tool.")
    assert json.loads(clock)["timezone"] == "Asia/Tokyo"
    _, answer, *replies = asked.body["messages"]
    assert [call["id"] for call in answer["tool_calls"]] == [x["tool_call_id"] for x in replies]

    front.tool_answer = {"error": "No such city."}
    asked.call(calls[0])
    tab.button("Allow").click()
    asked = front.asked()
    assert results(asked)[-1] == "Error: No such city."
    asked.call(calls[0])
    expect(tab.button("Allow")).to_be_visible()
    tab.button("Stop").click()
    expect(tab.last).to_contain_text("Not run")
    tab.field("Tools").uncheck()
    asked = tab.send("Go on")
    assert ("stopped" in results(asked)[-1], offered(asked), len(front.tool_runs)) == (True, [], 2)


def test_a_call_that_a_reload_left_undecided_never_runs(front, visit):
    front.answers["/tools"] = [served("weather")]
    tab = visit()
    tab.send("Hi").call(("weather", "{}"))
    deadline = time.monotonic() + PATIENCE
    while not any(message["calls"] for message in tab.records()[1]):
        assert time.monotonic() < deadline
    expect(tab.button("Allow")).to_be_visible()
    tab.page.reload()
    tab.idle()
    expect(tab.last).to_contain_text("Not run")
    roles = [role for role, _ in tab.send("Go on").turns]
    assert (roles, front.tool_runs) == (["user", "assistant", "tool", "user"], [])


def test_a_default_server_is_contacted_only_while_the_user_has_it_on(front, visit, mcp):
    headers = {"Authorization": "Basic YTpi"}
    front.answers["/ui-config"] = {
        "mcpServers": [{"name": "My box", "url": mcp.url, "headers": headers, "enabled": True}]
    }
    tab = visit()
    assert not offered(tab.exchange("One", "A"))
    tab.button("Settings").click()
    expect(tab.field("Enabled")).not_to_be_checked()
    assert not mcp.contacts
    tab.field("Enabled").check()
    expect(tab.page.get_by_text("Connected. Tools: echo, hang.")).to_be_visible()
    tab.button("Done").click()

    asked = tab.send("Two")
    assert offered(asked) == ["My_box_echo", "My_box_hang"]
    asked.call(("My_box_echo", '{"text": "Boo"}'))
    expect(tab.button("Allow")).to_be_visible()
    assert not mcp.params("tools/call")
    mcp.session = "second"
    tab.button("Allow").click()
    asked = front.asked()
    assert (results(asked), len(mcp.params("initialize"))) == (["Boo"], 2)
    assert {sent["authorization"] for _, sent in mcp.received} == {"Basic YTpi"}
    assert mcp.received[-1][1]["mcp-protocol-version"] == "2025-03-26"
    asked.call(("My_box_hang", "{}"))
    tab.button("Allow").click()
    assert mcp.hanging.wait(PATIENCE)
    tab.button("Stop").click()
    assert mcp.cancelled.wait(PATIENCE)
    expect(tab.last).to_contain_text("Interrupted")

    tab.send("Three").call(("My_box_echo", '{"text": "Late"}'))
    contacts = mcp.contacts
    tab.button("Settings").click()
    tab.field("URL").fill(f"{mcp.url}/moved")
    expect(tab.field("Enabled")).not_to_be_checked()
    tab.button("Remove").click()
    tab.button("Done").click()
    tab.button("Allow").click()
    assert "turned off" in results(tab.finish(front.asked(), "B"))[-1]
    tab.reload()
    tab.button("Settings").click()
    expect(tab.field("URL")).to_have_count(0)
    assert mcp.contacts == contacts


def test_servers_are_checked_and_edited_one_by_one_in_their_order(tab, mcp):
    tab.button("Settings").click()
    first = add_server(tab, "zeta", mcp.url)
    expect(first.get_by_label("Enabled")).to_be_in_viewport()
    headers, status = first.get_by_label("Headers"), first.get_by_role("status")
    refusals = {
        "no colon": "Name: value",
        "a b: c": "Name: value",
        "X-Key: é": "ASCII",
        "X-Key: 1\nx-key: 2": "line 2: x-key is given twice",
        "COOKIE: a": "set by the browser",
    }
    for text, reason in refusals.items():
        headers.fill(text)
        headers.blur()
        expect(status).to_contain_text(reason)
    first.get_by_label("Enabled").click()
    expect(first.get_by_label("Enabled")).not_to_be_checked()

    second = add_server(tab, "alpha", "ftp://127.0.0.1")
    second.get_by_label("URL").blur()
    expect(second.get_by_role("status")).to_contain_text("must start with http")
    second.get_by_label("URL").fill(mcp.url)
    add_server(tab, "gone", mcp.url).get_by_role("button", name="Remove").click()
    expect(headers).to_have_value("COOKIE: a")
    assert not mcp.contacts
    headers.fill("authorization: bearer a:b")
    first.get_by_label("Enabled").check()
    expect(first.get_by_label("Enabled")).to_be_focused()
    expect(status).to_contain_text("Connected")
    assert mcp.received[0][1]["authorization"] == "bearer a:b"
    tab.reload()
    tab.button("Settings").click()
    values = "(fields) => fields.map((x) => (x.type === 'checkbox' ? x.checked : x.value))"
    assert tab.field("Name").evaluate_all(values) == ["zeta", "alpha"]
    assert tab.field("Enabled").evaluate_all(values) == [True, False]


def test_the_official_sdks_server_works_beside_one_that_fails(tab, front, official):
    tab.button("Settings").click()
    for name, url in {"bad": f"{official}/nothing", "sums": official}.items():
        add_server(tab, name, url).get_by_label("Enabled").check()
    tab.button("Done").click()
    asked = tab.send("Hi")
    assert offered(asked) == ["sums_add"]
    expect(tab.notices).to_contain_text("The tools of bad are left out")
    asked.call(("sums_add", '{"a": 2, "b": 3}'), ("sums_add", '{"a": "x"}'))
    tab.button("Allow").click()
    tab.button("Allow").click()
    five, refused = results(front.asked())
    assert (five, refused[:6]) == ("5", "Error:")
