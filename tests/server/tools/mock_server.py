"""An MCP stdio server that misbehaves on request: `mock_server.py JOURNAL [QUIRK...]`.

It notes its starts, its descendants and every message that it gets in the journal.
"""

import json
import os
import signal
import sys
import threading
import time

JOURNAL, *QUIRKS = sys.argv[1:]
TOOLS = {}
OUTPUT = threading.Lock()
HELD = []
PONGS = threading.Semaphore(0)


def note(**entry):
    journal = os.open(JOURNAL, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(journal, json.dumps(entry).encode() + b"\n")
    os.close(journal)


def write(*parts):
    with OUTPUT:
        sys.stdout.buffer.writelines(parts)
        sys.stdout.buffer.flush()


def line(**message):
    return json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n"


def text(words):
    return {"content": [{"type": "text", "text": words}]}


def tool(function):
    TOOLS[function.__name__] = function
    return function


@tool
def echo(id, **arguments):
    return text(json.dumps(arguments))


@tool
def give(id, result):
    return result


@tool
def refuse(id):
    write(line(id=id, error={"code": -32603, "message": "Out of paper"}))


@tool
def whereabouts(id):
    return text(json.dumps({"cwd": os.path.realpath("."), "env": dict(os.environ)}))


@tool
def hold(id):
    """Unanswered until `release`, cancelled or not: a cancellation may always come too late."""
    HELD.append(id)
    note(held=id)


@tool
def release(id):
    while HELD:
        write(line(id=HELD.pop(), result=text("late")))
    return text("released")


@tool
def crash(id, answers=False):
    if answers:
        write(line(method="notifications/message") * 500, line(id=id, result=text("farewell")))
    os.write(2, b"the last straw\n")
    os._exit(3)


@tool
def deafen(id):
    os.close(0)
    write(line(id=id, result=text("deaf")))
    linger()


@tool
def garble(id):
    write(b"Listening...\n\n\xff\xfe\n[]\n7\n{}\n", b"[" * 100_000, b"\n", b'{"jsonrpc":\n')
    write(line(id=10**6, result={}), line(id=None, error={"code": -32700, "message": "?"}))
    write(line(id="\ud83d", method="unheard/of"))
    answer = line(id=id, result=text("caf? \ud83d")).replace(b"?", b"\xe9").replace(b"\n", b"\r\n")
    for byte in answer:
        write(bytes([byte]))


@tool
def flood(id, mebibytes=0, notifications=0, pings=0):
    for _ in range(mebibytes):
        write(b"x" * 2**20)
        sys.stderr.buffer.write(b"y" * 2**20)
    news = line(method="notifications/message", params={"level": "info", "data": "z" * 10_000})
    write(b"\n", *[news] * notifications)
    write(*[line(id=number, method="ping") for number in range(pings)])
    for _ in range(pings):
        PONGS.acquire()
    return text("dry")


def listing(params):
    if "endless" in QUIRKS:
        entries = [{"name": "again", "inputSchema": {"type": "object"}}] * 100
        return {"tools": entries * ("empty" not in QUIRKS), "nextCursor": "more"}
    if "schemaless" in QUIRKS:
        return {"tools": [{"name": "bare"}]}
    names = [*TOOLS, *(quirk.removeprefix("also=") for quirk in QUIRKS if "=" in quirk)]
    entries = [{"name": name, "inputSchema": {"type": "object"}} for name in names]
    entries[0] |= {"description": "Says it back.", "annotations": {"readOnlyHint": True}}
    start = int(params.get("cursor", 0))
    more = {"nextCursor": str(start + 3)} if start + 3 < len(entries) else {}
    return {"tools": entries[start : start + 3]} | more


def answer(id, method, params):
    if method == "initialize":
        result = {
            "protocolVersion": "1999-01-01" if "ancient" in QUIRKS else "2024-11-05",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "mock", "version": "1"},
        }
    elif method == "ping":
        result = {}
    elif method == "tools/list":
        result = listing(params)
    elif method != "tools/call":
        return write(line(id=id, error={"code": -32601, "message": "Method not found"}))
    elif params["name"] not in TOOLS:
        return write(line(id=id, error={"code": -32602, "message": "Unknown tool"}))
    else:
        result = TOOLS[params["name"]](id, **params.get("arguments", {}))
    if result is not None:
        write(line(id=id, result=result))


def linger():
    time.sleep(120)
    os._exit(0)


def main():
    note(started=os.getpid())
    if os.access(f"{JOURNAL}.broken", os.F_OK):
        sys.exit("no licence")
    if "stubborn" in QUIRKS:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if "grandchild" in QUIRKS:
        note(descendant=os.fork() or linger())
    for received in sys.stdin.buffer:
        try:
            message = json.loads(received)
        except ValueError:
            write(line(id=None, error={"code": -32700, "message": "Parse error"}))
            continue
        if "method" not in message:
            PONGS.release()
            continue
        note(**message)
        if "id" not in message or "mute" in QUIRKS:
            continue
        request = message["id"], message["method"], message.get("params", {})
        if request[2].get("name") == "flood":  # It needs this thread to read the pongs.
            threading.Thread(target=answer, args=request, daemon=True).start()
        else:
            answer(*request)
    note(closed=os.getpid())
    if "stubborn" in QUIRKS:
        linger()


main()
