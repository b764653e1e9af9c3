"""Starts a server on the loopback address, and times requests to it."""

from __future__ import annotations

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

FERRULE = sys.executable, "-m", "ferrule", "serve", "--backend", "cpu", "--strict", "--log-disable"


@dataclass(frozen=True)
class Server:
    pid: int
    port: int

    @contextlib.contextmanager
    def sending(self, path: str, body: object = None) -> Iterator[http.client.HTTPConnection]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
            connection.request(method, path, data, {"content-type": "application/json"})
            yield connection

    def call(self, path: str, body: object = None) -> tuple[int, bytes]:
        with self.sending(path, body) as connection:
            response = connection.getresponse()
            return response.status, response.read()

    def stream(self, body: dict[str, Any]) -> tuple[float, dict[str, Any]]:
        """Gives the seconds to the first token, and the last event."""
        started, first, last = time.perf_counter(), 0.0, b""
        with self.sending("/completion", body | {"stream": True}) as connection:
            response = connection.getresponse()
            assert response.status == 200, response.read()
            for line in response:
                if line.startswith(b"data: "):
                    first, last = first or time.perf_counter() - started, line
        return first, json.loads(last.removeprefix(b"data: "))


@contextlib.contextmanager
def serving(*command: object) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*map(str, command), "--port", str(port)]) as process:
        try:
            server, status = Server(process.pid, port), 0
            while status != 200:
                assert process.poll() is None, f"{command[0]} has exited."
                time.sleep(0.2)
                with contextlib.suppress(ConnectionError):
                    status, _ = server.call("/health")
            yield server
        finally:
            process.terminate()
