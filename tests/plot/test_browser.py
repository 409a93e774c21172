"""The report in Chromium, opened as a local file."""

import shutil

import pytest

from duckclust import plot
from tests.plot.pages import create_hostile_tables

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")
# Without these, Chromium contacts its vendor's hosts.
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
PHONE_WIDTH, PAPER_WIDTH, DESKTOP_WIDTH = 360, 688, 1280  # In CSS pixels; the paper is A4 within the page's margins.


@pytest.mark.skipif(not CHROMIUM_PATH, reason="chromium is not on PATH")
def test_page_is_self_contained_and_fits_each_width(con, tmp_path):
    from playwright.sync_api import sync_playwright

    url = plot.report(con, *create_hostile_tables(con), tmp_path / "report.html").as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=CHROMIUM_FLAGS)
        page, requests, messages = browser.new_page(offline=True), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))  # Includes what the page's policy blocks.
        page.goto(url)
        assert (requests, messages) == ([url], [])
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True]
        for media, width in [("screen", PHONE_WIDTH), ("screen", DESKTOP_WIDTH), ("print", PAPER_WIDTH)]:
            page.emulate_media(media=media)
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
            assert page.locator("#cluster-3 .profile .box").first.is_visible()
        assert page.pdf().startswith(b"%PDF")
