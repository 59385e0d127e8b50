"""Headless Chromium, with a record of each page's errors and of its requests to other addresses."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field

import pytest
from playwright.sync_api import Browser, Page, sync_playwright

# A host name that would run a script, fetch an image or be typeset, wherever it is not kept as text.
MARKUP = "<img src=x><b>$a$&lt;*_b_*"
WIDTHS = {"desktop": {"width": 1140, "height": 800}, "phone": {"width": 360, "height": 700}}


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
    """Opens `url`. Requests to other addresses are recorded, and get an empty answer.

    With `frame`, only those by frames with that text in their address are recorded.
    """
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


def wait_until_drawn(frame, width: str, theme: str) -> None:
    """Returns once every plot has been drawn in that theme's colour of text, for a screen of that width."""
    text = "rgb(231, 233, 236)" if theme == "dark" else "rgb(27, 31, 36)"
    frame.locator("html").evaluate(_DRAWN, [text, WIDTHS[width]["width"]])


_DRAWN = """async (root, [colour, width]) => {
    const drawn = ({ _fullLayout: full, clientWidth }) =>
        full?.font.color === colour && full.width === clientWidth;
    const fits = () => root.clientWidth <= width && root.clientWidth > width - 40;
    const isDone = () =>
        root.querySelector("body[data-drawn]") && [...root.querySelectorAll("div.plot")].every(drawn);
    for (let tries = 0; !fits() || !isDone(); tries++) {
        if (tries > 1000) throw new Error("the plots were not drawn again");
        await new Promise((resume) => setTimeout(resume, 50));
    }
}"""


def misfits(frame) -> list[str]:
    """What makes a page scroll sideways, and the texts of its plots that are cut off or overprint."""
    return frame.locator("html").evaluate(_MISFITS)


_MISFITS = """(root) => {
    const found = [];
    for (const box of [root, ...root.querySelectorAll(".table, article, nav")]) {
        if (box.scrollWidth > box.clientWidth + 1) found.push(`scrolls: ${box.textContent.slice(0, 60)}`);
    }
    for (const plot of root.querySelectorAll("div.plot")) {
        const frame = plot.getBoundingClientRect();
        const area = plot.querySelector(".nsewdrag").getBoundingClientRect();
        if (area.width < 0.4 * frame.width) found.push(`${plot.id} is squeezed to ${area.width} px`);
        const labels = ".ytick, .legend, .textpoint, .bartext";
        const texts = [...plot.querySelectorAll("text")]
            .map((text) => [text.textContent, text.getBoundingClientRect(), text.closest(labels)])
            .filter(([text, box]) => text.trim() && box.width);
        for (const [index, [text, box, label]] of texts.entries()) {
            const sideways = Math.max(frame.left - box.left, box.right - frame.right);
            const upright = Math.max(frame.top - box.top, box.bottom - frame.bottom);
            if (Math.max(sideways, upright) > 1) found.push(`${plot.id} cuts off ${text}`);
            for (const [other, next, also] of label ? texts.slice(0, index) : []) {
                const wide = Math.min(box.right, next.right) - Math.max(box.left, next.left);
                const high = Math.min(box.bottom, next.bottom) - Math.max(box.top, next.top);
                if (also && wide > 2 && high > 2) found.push(`${plot.id} prints ${text} over ${other}`);
            }
        }
    }
    return found;
}"""
