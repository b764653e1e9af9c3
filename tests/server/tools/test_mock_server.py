"""The other tests are worth little unless the mock speaks the protocol."""

import json
import subprocess

from mcp import types

from tests.server.tools.mocks import NAMES


def test_the_mock_keeps_to_json_rpc_and_mcp(mock):
    hello = {
        "protocolVersion": "2024-11-05",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    }
    messages = [
        {"id": 0, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"method": "notifications/unheard_of"},
        {"id": "one", "method": "tools/list"},
        {"id": 2, "method": "tools/call", "params": {"name": "echo"}},
        {"id": 3, "method": "tools/call", "params": {"name": "absent"}},
        {"id": 4, "method": "unheard/of"},
        {"id": 5, "method": "ping"},
    ]
    lines = "".join(json.dumps({"jsonrpc": "2.0"} | each) + "\n" for each in messages) + "{\n"
    output = subprocess.check_output(mock.command(), input=lines, text=True, timeout=60)
    replies = [*map(types.jsonrpc_message_adapter.validate_json, output.splitlines())]
    assert [reply.id for reply in replies] == [0, "one", 2, 3, 4, 5, None]
    greeting, listing, call, absent, unheard, ping, broken = replies
    assert types.InitializeResult.model_validate(greeting.result).protocol_version == "2024-11-05"
    page = types.ListToolsResult.model_validate(listing.result)
    assert ([tool.name for tool in page.tools], page.next_cursor) == (NAMES[:3], "3")
    assert types.CallToolResult.model_validate(call.result).content[0].text == "{}"
    assert [each.error.code for each in (absent, unheard, broken)] == [-32602, -32601, -32700]
    assert ping.result == {}
