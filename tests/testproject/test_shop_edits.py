"""An editor changes a price in the shop, in headless Chromium."""

import subprocess

import pytest
from playwright.sync_api import expect

from testproject.run import running_shop
from testproject.servers import ROOT
from tests.support.browser import browsing, check_layout, log_in
from tests.support.callers import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shop():
    with running_shop(query_seconds=0.01) as shop:
        yield shop


@pytest.fixture
def page(shop):
    with browsing(shop) as page:
        yield page


def test_the_new_price_shows_with_saved_and_after_logging_out(page):
    page.goto("/products/7/")
    assert "; hit" in page.goto("/products/7/").headers["cache-status"]
    log_in(page)
    check_layout(page, "shop-home")

    page.goto("/products/7/")
    page.get_by_role("link", name="Edit").click()
    page.get_by_label("Price").fill("-1")
    page.get_by_role("button", name="Save").click()
    expect(page.locator(".errorlist")).to_have_text(
        "Ensure this value is greater than or equal to 0."
    )
    check_layout(page, "shop-form")
    page.get_by_label("Price").fill("987.65")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("status")).to_have_text("Saved Lamp 7.")
    assert "987.65 €" in page.inner_text("body")

    page.get_by_role("button", name="Log out").click()
    expect(page.get_by_role("link", name="Log in")).to_be_visible()
    page.goto("/products/7/")
    assert "987.65 €" in page.inner_text("body")
    assert "; hit" in page.reload().headers["cache-status"]


def test_the_demo_login_sees_the_statistics_and_the_purge_form(page):
    missing = []
    page.on("response", lambda response: response.status >= 400 and missing.append(response.url))
    page.goto("/products/8/")
    assert "; hit" in page.reload().headers["cache-status"]
    page.get_by_role("link", name="Cache statistics").click()
    page.get_by_label("Username").fill("demo")
    page.locator("[name=password]").fill("demo")
    page.get_by_role("button", name="Log in").click()
    expect(page.get_by_role("button", name="Purge")).to_be_visible()
    # The worker that served the page sends its counts every few seconds.
    eventually(lambda: page.reload() and page.get_by_role("rowheader", name="product").count(), 60)
    check_layout(page, "shop-admin")
    assert missing == []


# Posts the page's main form that many times at once, and gives the statuses.
SUBMIT_TOGETHER = """(count) => {
  const form = document.querySelector("main form");
  const body = new FormData(form);
  const post = () => fetch(form.action, { method: "POST", body, redirect: "manual" });
  return Promise.all(Array.from({ length: count }, async () => (await post()).status));
}"""
REDIRECTED = 0  # fetch() hides a redirect's status


def test_logins_and_saves_at_the_same_time(page):
    page.goto("/accounts/login/")
    page.locator("[name=username]").fill("demo")
    page.locator("[name=password]").fill("demo")
    assert page.evaluate(SUBMIT_TOGETHER, 4) == [REDIRECTED] * 4
    page.goto("/products/9/edit/")
    assert page.evaluate(SUBMIT_TOGETHER, 30) == [REDIRECTED] * 30


def test_going_back_after_logging_out_does_not_show_the_member(page):
    log_in(page)
    page.goto("/products/7/")
    page.get_by_role("button", name="Log out").click()
    expect(page.get_by_role("link", name="Log in")).to_be_visible()
    page.evaluate("history.back()")
    expect(page.locator("h1")).to_have_text("Lamp 7")
    expect(page.locator("nav")).to_contain_text("Log in", timeout=10_000)


def test_the_language_switch_keeps_the_query(page):
    page.goto("/products/7/edit/")
    page.get_by_role("button", name="Deutsch").click()
    expect(page.locator("h1")).to_have_text("Anmelden")
    assert page.url.endswith("?next=/products/7/edit/")


def test_the_command_that_the_lab_prints_works_beside_it(shop):
    command = shop.command_line("explain_cache", "/products/7/")
    done = subprocess.run(command, shell=True, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.stdout.startswith("shared"), done.stderr
