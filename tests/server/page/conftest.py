import contextlib
import functools
import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.page.mocks import PATIENCE, Front, Mcp, listening
from tests.server.page.tab import Tab
from tests.server.servers import serving

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]


@pytest.fixture(scope="package")
def configured(path, tmp_path_factory):
    """A real server, with a key and defaults for the page."""
    file = tmp_path_factory.mktemp("page") / "ui.json"
    file.write_text(json.dumps({"theme": "dark", "max_tokens": "12", "enableThinking": "false"}))
    with serving(path, "-c", 256, "--ui-config-file", file) as server:
        yield server


@pytest.fixture(scope="package")
def fetch(configured):
    @functools.cache
    def fetch(path):
        with contextlib.closing(configured.send(path)) as connection:
            response = connection.getresponse()
            return response.status, response.headers, response.read()

    return fetch


@pytest.fixture(scope="package")
def browser():
    """Not for the session: Playwright keeps an event loop running in this thread."""
    chromium = shutil.which("chromium")
    assert chromium, "The page's tests need chromium on the PATH."
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture(scope="package")
def window(browser):
    """One for all tests, since it is slow to open. A blank tab holds it open."""
    options = {"viewport": {"width": 800, "height": 600}, "timezone_id": "Asia/Tokyo"}
    with browser.new_context(reduced_motion="reduce", **options) as context:
        context.on("dialog", lambda dialog: dialog.accept())
        context.new_page()
        yield context


@pytest.fixture(scope="package")
def devtools(window):
    return window.new_cdp_session(window.pages[0])


@pytest.fixture
def context(window):
    """No script may fail, and none may try what the content security policy forbids."""
    faults = []
    listeners = {
        "weberror": lambda event: faults.append(event.error.stack),
        "console": lambda line: "Policy" in line.text and faults.append(line.text),
    }
    for event, listener in listeners.items():
        window.on(event, listener)
    yield window
    for event, listener in listeners.items():
        window.remove_listener(event, listener)
    for page in window.pages[1:]:
        page.close()
    assert not faults


@pytest.fixture
def front(fetch, devtools):
    with listening(Front(fetch)) as front:
        # An earlier test may have had the same port.
        devtools.send("Storage.clearDataForOrigin", {"origin": front.url, "storageTypes": "all"})
        yield front


@pytest.fixture
def mcp():
    with listening(Mcp()) as mcp:
        yield mcp


@pytest.fixture
def visit(context, front):
    def visit(url=None):
        tab = Tab(context.new_page(), front)
        tab.page.goto(url or front.url)
        tab.idle()
        return tab

    return visit


@pytest.fixture
def tab(visit):
    return visit()
