"""Mock MCP servers, and the tools' routes within this process."""

import contextlib
import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import anyio
import httpx2
import psutil
from fastapi import FastAPI

from ferrule.server import tools

SCRIPT = Path(__file__).with_name("mock_server.py")
NAMES = ["echo", "give", "refuse", "whereabouts", "hold", "release"]
NAMES += ["crash", "deafen", "garble", "flood"]


@dataclass
class Mock:
    journal: Path

    def command(self, *quirks):
        return [sys.executable, "-I", "-S", str(SCRIPT), str(self.journal), *quirks]

    def entry(self, *quirks, **keys):
        command, *args = self.command(*quirks)
        return {"command": command, "args": args, **keys}

    def notes(self):
        lines = self.journal.read_text().split("\n")[:-1] if self.journal.exists() else []
        return [json.loads(line) for line in lines]

    def noted(self, key):
        return [note[key] for note in self.notes() if key in note]

    def cancelled(self):
        notes = [note for note in self.notes() if note.get("method") == "notifications/cancelled"]
        return [note["params"]["requestId"] for note in notes]

    def survivors(self):
        """Zombies too."""
        return [*filter(psutil.pid_exists, self.noted("started") + self.noted("descendant"))]


@dataclass
class Client:
    http: httpx2.AsyncClient

    async def listed(self):
        return {entry["tool"]: entry for entry in (await self.http.get("/tools")).json()}

    async def call(self, tool, **params):
        body = json.dumps({"tool": tool, "params": params})
        response = await self.http.post("/tools", content=body)
        assert response.status_code == 200
        return response.json()


@contextlib.asynccontextmanager
async def running(*builtin, **servers):
    """It must leave no process, zombie or descriptor."""
    app, us = FastAPI(), psutil.Process()
    app.include_router(tools.routes(builtin, [{"mcpServers": servers}]))
    children, descriptors = {*us.children()}, us.num_fds()
    http = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost")
    with anyio.fail_after(60):
        async with app.router.lifespan_context(app), http:
            yield Client(http)
    assert {*us.children()} <= children
    assert us.num_fds() <= descriptors


def said(text):
    return {"plain_text_response": text}


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


async def until(condition):
    await anyio.to_thread.run_sync(wait_until, condition)
