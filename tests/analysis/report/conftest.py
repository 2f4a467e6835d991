import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.commands import opledger

# With these, Chromium itself contacts nothing.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def show(browser):
    """Open a page. The test fails if it asks for anything, or if the browser objects to it."""
    page, events = browser.new_page(viewport={"width": 1100, "height": 900}, offline=True), []
    page.set_default_timeout(20_000)
    page.on("console", lambda message: events.append(message.text))
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: events.append(request.url))
    opened = set()

    def show(file):
        opened.add(url := file.absolute().as_uri())
        page.goto(url)
        return page

    yield show
    page.close()
    assert {event for event in events if not event.startswith("data:")} == opened


@pytest.fixture
def report(folder, show):
    """Run the command on `ledger`, and open its page."""

    def report(*options, status=0):
        result = opledger("report", "-o", "page.html", *options)
        assert result.status == status, result.err
        return show(folder / "page.html")

    return report
