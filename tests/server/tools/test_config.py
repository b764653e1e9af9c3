import pytest

from ferrule.errors import InputError
from ferrule.server.tools.config import launches


@pytest.mark.parametrize("document", [[], None, {}, {"mcpServers": []}, {"servers": {}}])
def test_a_document_needs_its_servers(document):
    with pytest.raises(InputError, match='under "mcpServers"'):
        launches([document])


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"command": ["npx"]}, "command"),
        ({"args": "-y"}, "args"),
        ({"args": ["--port", 80]}, "args.1"),
        ({"env": {"TOKEN": 12345}}, "env.TOKEN"),
        ({"cwd": 1}, "cwd"),
        ({"timeout_ms": 0}, "timeout_ms"),
        ({"timeout_ms": "5"}, "timeout_ms"),
        ({"timeout_ms": True}, "timeout_ms"),
        ({"timeout_ms": float("nan")}, "timeout_ms"),
        ({"disabled": "false"}, "disabled"),
    ],
)
def test_an_error_names_the_server_and_the_key_but_not_the_value(keys, named):
    with pytest.raises(InputError, match=f"MCP server 'files': {named}: ") as caught:
        launches([{"mcpServers": {"files": {"command": "npx"} | keys}}])
    assert "12345" not in str(caught.value)


@pytest.mark.parametrize(
    ("servers", "message"),
    [({"files": "npx"}, "'files' must be an object"), ({" ": {"command": "npx"}}, "name is empty")],
)
def test_a_bad_entry(servers, message):
    with pytest.raises(InputError, match=message):
        launches([{"mcpServers": servers}])


def test_documents_merge_in_order_and_what_is_left_out_is_said(caplog):
    first = {
        "z": {"command": "first", "type": "stdio", "timeout": 5},
        "remote": {"url": "http://localhost/mcp"},
        "off": {"command": "off", "disabled": True},
    }
    second = {"z": {"command": "second"}, "a": {"command": "third", "timeout_ms": 5}}
    found = launches([{"mcpServers": first, "theme": "dark"}, {"mcpServers": second}])
    assert [(name, each.command, each.timeout_ms) for name, each in found.items()] == [
        ("z", "first", 30_000),
        ("a", "third", 5),
    ]
    assert caplog.messages == [
        "MCP server 'z': the unknown key 'timeout' is ignored.",
        "MCP server 'remote' is skipped: it has no command to run over stdio.",
        "MCP server 'z' is given twice. The second is skipped.",
    ]
