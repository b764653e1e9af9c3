"""Loopback servers that do what a test tells them: a front for the real one, and MCP's."""

import contextlib
import functools
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PATIENCE = 30
DONE = b"data: [DONE]\n\n"
TIMINGS = {"predicted_n": 7, "predicted_per_second": 41.26}


class Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        size = int(self.headers.get("content-length", 0))
        self.body = json.loads(self.rfile.read(size)) if size else None
        self.server.mock.respond(self)

    do_GET = do_POST = do_OPTIONS = handle_any

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def json(self, body, status=200, headers=None):
        self.begin(status, {"content-type": "application/json"} | (headers or {}))
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Listener(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *_):
        """The page hangs up whenever it likes."""


@contextlib.contextmanager
def listening(mock):
    with Listener(("127.0.0.1", 0), Handler) as listener:
        listener.mock, mock.url = mock, f"http://127.0.0.1:{listener.server_port}"
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield mock
        finally:
            listener.shutdown()


class Completion:
    """One request for a chat completion, which the test answers bit by bit."""

    def __init__(self, body):
        self.body = body
        self.parts = queue.Queue()

    @property
    def turns(self):
        return [(message["role"], message["content"]) for message in self.body["messages"]]

    def event(self, data):
        self.parts.put(f"data: {json.dumps(data)}\n\n".encode())

    def say(self, content=None, **delta):
        self.event({"choices": [{"delta": {"content": content, **delta}}]})

    def end(self, content=None, reason="stop"):
        choice = {"delta": {"content": content}, "finish_reason": reason}
        self.event({"choices": [choice], "timings": TIMINGS})
        self.parts.put(DONE)
        self.hang_up()

    def call(self, *calls):
        for index, (name, text) in enumerate(calls):
            first = {"name": name, "arguments": text[:3]}
            self.say(tool_calls=[{"index": index, "id": f"call{index}", "function": first}])
            self.say(tool_calls=[{"index": index, "function": {"arguments": text[3:]}}])
        self.end(reason="tool_calls")

    def refuse(self, status, message):
        self.parts.put((status, message))

    def hang_up(self):
        self.parts.put(None)


class Front:
    """Passes on the real server's page, headers and all, and scripts the rest."""

    def __init__(self, fetch):
        self._fetch = fetch
        self._completions = queue.Queue()
        self.answers = {"/ui-config": {}, "/v1/models": {"data": [{"id": "tiny"}]}}
        self.tool_runs = []
        self.tool_answer = {"plain_text_response": "Sunny."}

    def asked(self):
        return self._completions.get(timeout=PATIENCE)

    def respond(self, request):
        if request.path == "/v1/chat/completions":
            self._complete(request)
        elif request.command == "POST":
            self.tool_runs.append(request.body)
            request.json(self.tool_answer)
        elif request.path in self.answers:
            request.json(self.answers[request.path])
        else:
            status, headers, data = self._fetch(request.path)
            request.begin(status, headers)
            request.wfile.write(data)

    def _complete(self, request):
        completion = Completion(request.body)
        self._completions.put(completion)
        parts = iter(functools.partial(completion.parts.get, timeout=PATIENCE), None)
        for count, part in enumerate(parts):
            if isinstance(part, tuple):
                return request.json({"error": {"message": part[1]}}, part[0])
            if not count:
                request.begin(200, {"content-type": "text/event-stream"})
            request.wfile.write(part)


class Mcp:
    """Has two pages of tools. `hang` never answers, and `echo` answers in a stream."""

    def __init__(self):
        self.contacts = 0
        self.received = []
        self.session = "first"
        self.cancelled = threading.Event()
        self.hanging = threading.Event()

    def params(self, method):
        return [body.get("params") for body, _ in self.received if body["method"] == method]

    def respond(self, request):
        self.contacts += 1
        cors = {
            "access-control-allow-origin": "*",
            "access-control-allow-headers": request.headers["access-control-request-headers"] or "",
            "access-control-expose-headers": "mcp-session-id",
            "mcp-session-id": self.session,
        }
        if request.command == "OPTIONS":
            return request.begin(204, cors)
        body, method = request.body, request.body["method"]
        if method != "initialize" and request.headers["mcp-session-id"] != self.session:
            return request.begin(404, cors)
        self.received.append((body, request.headers))
        if "id" not in body:
            if method == "notifications/cancelled":
                self.cancelled.set()
            return request.begin(202, cors)
        answer = {"jsonrpc": "2.0", "id": body["id"]}
        if method != "tools/call":
            return request.json(answer | {"result": self._result(method, body)}, headers=cors)
        if body["params"]["name"] == "hang":
            self.hanging.set()
            return self.cancelled.wait(PATIENCE)
        request.begin(200, cors | {"content-type": "text/event-stream"})
        content = [{"type": "text", "text": body["params"]["arguments"]["text"]}]
        # A request of the server's own may have the same id as the client's.
        for message in ({"method": "ping"}, {"result": {"content": content}}):
            request.wfile.write(f"data: {json.dumps(answer | message)}\r\n\r\n".encode())

    def _result(self, method, body):
        if method == "initialize":
            info = {"name": "mock", "version": "1"}
            return {"protocolVersion": "2025-03-26", "capabilities": {}, "serverInfo": info}
        name, more = ("hang", {}) if body["params"] else ("echo", {"nextCursor": "rest"})
        return {"tools": [{"name": name, "inputSchema": {"type": "object"}}], **more}
