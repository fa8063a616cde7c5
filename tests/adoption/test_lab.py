"""The lab, in headless Chromium. STAMPEDE_SCREENSHOT names a file for the README's picture."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from testproject.run import running_shop

pytestmark = pytest.mark.slow
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "Install Chromium for this test."
    with running_shop() as shop, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1160, "height": 600})
        hosts, errors = set(), []
        page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"http://127.0.0.1:{shop.port}/lab/")
        yield page
        browser.close()
        assert (hosts, errors) == ({f"127.0.0.1:{shop.port}"}, [])


def prepare(page, button, state):
    page.get_by_role("button", name=button).click()
    expect(page.locator("#state")).to_have_text(state)


def fire(page, strategy):
    """The number of queries, and of requests that ran one, waited, and got a stale value."""
    shown = page.locator("section").count()
    page.get_by_label(strategy).check()
    page.get_by_role("button", name="Fire").click()
    expect(page.locator("section")).to_have_count(shown + 1, timeout=90_000)
    card = page.locator("section").first
    bars = (card.locator(f".timeline .{kind}").count() for kind in ("ran", "waited", "stale"))
    return int(card.locator(".queries").inner_text()), *bars


def test_each_strategy(page):
    prepare(page, "Let it go stale", "missing")
    expect(page.get_by_role("status").last).to_contain_text("nothing to go stale")
    queries, ran, waited, stale = fire(page, "plain")
    assert queries == ran > 1 and (waited, stale) == (0, 0)

    prepare(page, "Expire it", "missing")
    queries, ran, waited, stale = fire(page, "remember")
    assert (queries, ran, stale) == (1, 1, 0) and waited

    prepare(page, "Let it go stale", "stale")
    queries, ran, waited, stale = fire(page, "flexible")
    assert (queries, ran, waited) == (1, 0, 0) and stale
    if picture := os.environ.get("STAMPEDE_SCREENSHOT"):
        page.screenshot(path=picture, full_page=True)

    assert fire(page, "flexible") == (0, 0, 0, 0)
    prepare(page, "Expire it", "missing")
    queries, ran, waited, stale = fire(page, "lock")
    assert (queries, ran, stale) == (1, 1, 0) and waited
