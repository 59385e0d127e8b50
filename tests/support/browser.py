"""Headless Chromium, with a record of everything a page complained about or asked for."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field

import pytest
from playwright.sync_api import Browser, Page, sync_playwright

# A host name that would run a script, fetch an image or be typeset, wherever it is not kept as text.
MARKUP = "<img src=x><b>$a$&lt;*_b_*"


@dataclass
class Visit:
    page: Page
    errors: list[str] = field(default_factory=list)
    outside: list[str] = field(default_factory=list)  # requests beyond the page's own place; none is sent


def chromium_path() -> str | None:
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    if (path := chromium_path()) is None:
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
        try:
            yield browser
        finally:
            browser.close()


@contextlib.contextmanager
def visit(browser: Browser, url: str, frame: str = "", **options) -> Iterator[Visit]:
    """With `frame`, only requests by frames with that in their address count; others get an empty answer."""
    page = browser.new_page(**{"viewport": {"width": 1140, "height": 800}} | options)
    page.set_default_timeout(60_000)
    seen, own = Visit(page), url.partition("#")[0]

    def refuse(route) -> None:
        if frame in route.request.frame.url:
            seen.outside.append(route.request.url)
        route.fulfill(body="", headers={"Access-Control-Allow-Origin": "*"})

    page.route(lambda asked: not asked.startswith((own, "data:", "blob:")), refuse)
    page.on("console", lambda message: message.type == "error" and seen.errors.append(message.text))
    page.on("pageerror", lambda error: seen.errors.append(str(error)))
    try:
        page.goto(url)
        yield seen
    finally:
        page.close()
