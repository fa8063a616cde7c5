"""An editor changes a price in the shop, in headless Chromium."""

import pytest
from playwright.sync_api import expect

from testproject.run import running_shop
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
