"""Opens a job's page in a real browser."""

import contextlib
import os
from pathlib import Path

from playwright.sync_api import sync_playwright

from ddpwatch.cli import main
from tests.metrics.servers import program

DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 375, "height": 667}


@contextlib.contextmanager
def chromium():
    path = program("chromium")
    with sync_playwright() as playwright:
        # It looks up no name, so none of its own traffic leaves the machine.
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        with playwright.chromium.launch(executable_path=path, args=flags) as browser:
            yield browser


@contextlib.contextmanager
def opened(browser, folder, viewport=DESKTOP, **options):
    """Draws the folder's page, which must log nothing, load nothing and fit the screen's width.

    With SCREENSHOTS set to a folder, it leaves a picture there.
    """
    file = Path(folder).with_suffix(".html")
    assert main(["report", str(folder), "--html", str(file)]) == 0
    with browser.new_page(viewport=viewport, **options) as page:
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.goto(file.as_uri())
        if pictures := os.environ.get("SCREENSHOTS"):
            name = "-".join(map(str, (file.stem, viewport["width"], *options.values())))
            page.screenshot(path=Path(pictures, f"{name}.png"), full_page=True)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
        assert (requests, errors) == ([file.as_uri()], [])


def first_screen(page, section="answers"):
    """Returns the headline, and each answer whose first words can be read without scrolling."""
    seen = {"headline": page.inner_text("h1")}
    for row in page.locator(f"#{section} dl > div:has(strong)").all():
        box = row.locator("strong").bounding_box()
        if box["y"] + box["height"] <= page.viewport_size["height"]:
            seen[row.locator("dt").inner_text()] = row.locator("strong").inner_text()
    return seen
