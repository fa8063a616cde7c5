"""Headless Chromium in front of the shop in testproject/."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
WIDE, NARROW = {"width": 1160, "height": 600}, {"width": 360, "height": 700}


@contextmanager
def browsing(shop, locale="en"):
    """Yields a first tab. No tab may have a script error, or load anything from elsewhere."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "Install Chromium for this test."
    expect.set_options(timeout=60_000)
    origin = f"127.0.0.1:{shop.port}"
    with sync_playwright() as playwright:
        # Playwright would switch off the cache from which a real Back button takes its pages.
        as_usual = ["--disable-back-forward-cache"]
        browser = playwright.chromium.launch(
            executable_path=chromium, args=QUIET, ignore_default_args=as_usual
        )
        context = browser.new_context(base_url=f"http://{origin}", locale=locale, viewport=WIDE)
        hosts, errors = set(), []
        context.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        context.on("weberror", lambda error: errors.append(error.error))
        yield context.new_page()
        browser.close()
    assert (hosts, errors) == ({origin}, [])


def log_in(page):
    page.goto("/accounts/login/")
    page.locator("[name=username]").fill("demo")
    page.locator("[name=password]").fill("demo")
    page.locator("[name=password]").press("Enter")
    expect(page.locator("nav")).to_contain_text("demo")


def check_layout(page, name):
    """It fits a wide and a narrow window. STAMPEDE_SCREENSHOTS names a folder for pictures."""
    for size in (NARROW, WIDE):
        page.set_viewport_size(size)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
        if folder := os.environ.get("STAMPEDE_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{size['width']}.png"), full_page=True)
