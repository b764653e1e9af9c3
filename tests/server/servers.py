"""A real `ferrule serve` process, on a port of the loopback address that it picks itself."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import time
from dataclasses import dataclass

from ferrule.server.log import REQUEST_LINE

KEY = "sesame"
THINKS = "{% if enable_thinking %}<think>{% endif %}"
QUESTION = [{"role": "user", "content": "Hi"}]
LETTERS = dict.fromkeys(range(64, 90), 100)
"""As a bias, it makes every token one of a to z."""
NUMBER = {
    "type": "object",
    "properties": {"number": {"type": "integer", "minimum": 0, "maximum": 999}},
    "required": ["number"],
}


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    greeting: str = ""

    @classmethod
    def started(cls, process):
        greeting = ""
        while " at http://127.0.0.1:" not in greeting:
            greeting += (line := process.stderr.readline())
            assert line, greeting
        assert " on )" not in greeting, "It names no device."
        return cls(process, int(greeting.rpartition(":")[2]), greeting)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def send(self, path, body=None, headers=None):
        """Gives the connection, with its response still unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"x-api-key": KEY} if headers is None else headers
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def call(self, *arguments):
        with contextlib.closing(self.send(*arguments)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        is_json = response.headers["content-type"] == "application/json"
        return response.status, json.loads(text) if is_json else text

    def metric(self, name):
        return float(re.search(rf"^\w+:{name} (.*)", self.call("/metrics")[1], re.M)[1])

    def wait_for(self, name, value):
        deadline = time.monotonic() + 30
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} never became {value}"
            time.sleep(0.02)


@contextlib.contextmanager
def serving(path, *flags, key=KEY, status=0):
    """It must then stop when told to, having logged nothing but its requests."""
    command = [sys.executable, "-m", "ferrule", "serve", "-m", path, "--backend", "cpu", "-t", 1]
    command += ["--port", 0, *(["--api-key", key] if key else []), *flags]
    with subprocess.Popen([*map(str, command)], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Server.started(process)
            process.terminate()
            lines = process.communicate(timeout=60)[1].splitlines()
            usual = re.compile(rf"{REQUEST_LINE.pattern}|Waiting up to|\S+ lines were lost")
            assert ([x for x in lines if not usual.match(x)], process.returncode) == ([], status)
        finally:
            process.kill()
