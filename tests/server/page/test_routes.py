"""What the server does for the page, and the page against a real model."""

import json
import re

import pytest
from playwright.sync_api import expect

from ferrule.errors import InputError
from ferrule.server import page
from ferrule.server.page.defaults import checked
from tests.server.page.tab import Tab
from tests.server.servers import KEY

URL = "http://127.0.0.1:1/mcp"


def test_the_page_is_open_but_its_defaults_need_the_key(configured, fetch):
    assert configured.call("/", None, {})[0] == configured.call("/page/main.js", None, {})[0] == 200
    assert configured.call("/ui-config", None, {})[0] == 401
    expected = {"theme": "dark", "max_tokens": 12, "enableThinking": False}
    assert configured.call("/ui-config") == (200, expected)
    policy = fetch("/")[1]["content-security-policy"]
    assert {"default-src 'none'", "frame-ancestors 'none'"} <= {*policy.split("; ")}
    assert "unsafe" not in policy
    assert fetch("/")[1]["x-dns-prefetch-control"] == "off"


@pytest.mark.parametrize(
    "name", ["../defaults.py", "..%2Fdefaults.py", "%2e%2e", "..%5Cdefaults.py", "a%00.js", ""]
)
def test_no_name_leaves_the_folder(configured, name):
    assert configured.call(f"/page/{name}", None, {})[0] == 404


def test_llama_servers_spellings_are_read():
    server = {"id": "a", "url": URL, "enabled": True, "headers": json.dumps({"X-Key": "k"})}
    given = {
        "showMessageStats": "false",
        "showThoughtInProgress": True,
        "temperature": 0,
        "top_k": "",
        "top_p": "0.5",
        "seed": None,
        "max_tokens": -1.0,
        "pasteLongTextToFileLen": 2500,
        "mcpServers": json.dumps([server]),
    }
    assert checked(given) == {
        "showMessageStats": False,
        "showThoughtInProgress": True,
        "temperature": 0,
        "top_p": 0.5,
        "max_tokens": -1,
        "mcpServers": [{"url": URL, "name": "", "headers": {"X-Key": "k"}}],
    }


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ([], "the top level"),
        ({"them": "dark"}, "no key them. The keys are: theme,"),
        ({"theme": "pink"}, "theme"),
        ({"systemMessage": 3}, "systemMessage"),
        ({"systemMessage": "\ud800"}, "UI config"),
        ({"enableThinking": "yes"}, "enableThinking"),
        ({"temperature": True}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"top_k": -1}, "top_k"),
        ({"seed": 2**53}, "seed"),
        ({"mcpServers": {"a": {}}}, "mcpServers"),
        ({"mcpServers": [{"command": "x", "url": URL}]}, "no key mcpServers.0.command"),
        ({"mcpServers": [{"url": "javascript:1"}]}, "mcpServers.0.url"),
        ({"mcpServers": [{"url": "http://me:pw@127.0.0.1"}]}, "mcpServers.0.url"),
        ({"mcpServers": [{"url": URL, "headers": {"a b": "c"}}]}, "mcpServers.0.headers.a b"),
        ({"mcpServers": [{"url": URL, "headers": {"a": "c\n"}}]}, "mcpServers.0.headers.a"),
    ],
)
def test_a_bad_default_is_named(given, named):
    with pytest.raises(InputError, match=re.escape(named)):
        page.routes(given)


def test_a_conversation_with_a_real_model(context, configured):
    tab, requests = Tab(context.new_page()), []
    tab.page.on("request", lambda request: requests.append(request.url))
    tab.page.goto(configured.url)
    tab.field("API key").fill("wröng ☃")
    tab.field("API key").press("Enter")
    expect(tab.page.get_by_text("The server refused that key.")).to_be_visible()
    tab.field("API key").fill(KEY)
    tab.field("API key").press("Enter")
    tab.idle()
    expect(tab.page.locator("html")).to_have_css("color-scheme", "dark")
    expect(tab.field("Thinking")).not_to_be_checked()

    tab.button("Settings").click()
    tab.field("Temperature").fill("0")
    tab.page.keyboard.press("Escape")
    tab.send("Hi \0")
    expect(tab.last).to_contain_text(re.compile(r"tiny · \d+ tokens · [\d.]+ tokens/s"))
    tab.saved()
    body = {"messages": [{"role": "user", "content": "Hi \0"}], "temperature": 0, "max_tokens": 12}
    expected = configured.call("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"]
    assert expected
    assert {message["content"] for message in tab.records()[1]} == {"Hi \0", expected}

    tab.reload()
    tab.send("a" * 300)
    expect(tab.last.locator(".error")).to_contain_text("256")
    assert {url.split("/")[2] for url in requests} == {f"127.0.0.1:{configured.port}"}
    tab.button("Settings").click()
    tab.button("Forget the API key").click()
    tab.page.reload()
    tab.field("API key").press("Escape")
    expect(tab.notices).to_contain_text("The API key is missing or wrong.")
