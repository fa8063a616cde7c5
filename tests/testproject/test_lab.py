"""The lab, in headless Chromium. STAMPEDE_SCREENSHOT names a file for the README's picture."""

import os

import pytest
import redis
from playwright.sync_api import expect

from testproject.lab.strategies import STRATEGIES
from testproject.run import running_shop
from tests.support.browser import browsing, check_layout, log_in
from tests.support.shop import sales_table_missing

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shop():
    with running_shop(0.3 if "STAMPEDE_SCREENSHOT" in os.environ else 0.15) as shop:
        yield shop


@pytest.fixture
def page(shop):
    with browsing(shop) as page:
        page.goto("/lab/")
        prepare(page, "Expire it", "missing")
        yield page


def prepare(page, button, state):
    page.get_by_role("button", name=button).click()
    expect(page.get_by_role("button", name=button)).to_be_enabled()
    expect(page.locator("#state")).to_have_text(state)


def press_fire(page, strategy, count=30):
    page.get_by_role("radio", name=strategy).check()
    page.get_by_label("requests").fill(str(count))
    page.get_by_role("button", name="Fire").click()


def newest_card(page):
    expect(page.locator("#notice")).to_contain_text("Each bar")
    return page.locator("section").first


def counts(card):
    """The number of queries, and of requests that ran one, waited, and got a stale value."""
    bars = (card.locator(f".timeline .{kind}").count() for kind in ("ran", "waited", "stale"))
    return int(card.locator(".queries").inner_text()), *bars


def milliseconds(text):
    number, unit = text.split()
    return float(number) * (1000 if unit == "s" else 1)


def fire(page, strategy, count=30):
    press_fire(page, strategy, count)
    return counts(newest_card(page))


def test_each_strategy(page):
    for name, strategy in STRATEGIES.items():
        expect(page.get_by_role("radio", name=name)).to_have_accessible_description(
            strategy.__doc__
        )
    prepare(page, "Let it go stale", "missing")
    expect(page.locator("#notice")).to_contain_text("nothing to go stale")
    queries, ran, waited, stale = fire(page, "plain")
    assert queries == ran > 1 and (waited, stale) == (0, 0)

    prepare(page, "Expire it", "missing")
    queries, ran, waited, stale = fire(page, "remember")
    assert (queries, ran, stale) == (1, 1, 0) and waited

    prepare(page, "Let it go stale", "stale")
    queries, ran, waited, stale = fire(page, "flexible")
    assert (queries, ran, waited) == (1, 0, 0) and stale
    check_layout(page, "lab")
    if picture := os.environ.get("STAMPEDE_SCREENSHOT"):
        page.screenshot(path=picture, full_page=True)

    assert fire(page, "flexible") == (0, 0, 0, 0)
    prepare(page, "Let it go stale", "stale")
    for strategy in ("plain", "lock"):
        assert fire(page, strategy) == (0, 0, 0, 30)
        expect(newest_card(page).locator(".legend")).to_have_text("30 got stale")

    prepare(page, "Expire it", "missing")
    queries, ran, waited, stale = fire(page, "lock")
    assert (queries, ran, stale) == (1, 1, 0) and waited
    assert fire(page, "flexible")[:3] == (1, 0, 0)
    expect(newest_card(page)).to_contain_text("store no fresh time")


def test_cards_share_a_time_scale_and_one_query_shows_among_200_requests(page):
    fire(page, "plain", 10)
    prepare(page, "Expire it", "missing")
    assert fire(page, "flexible", 200)[:2] == (1, 1)
    for bar in (".database .query", ".timeline .ran"):
        assert newest_card(page).locator(bar).bounding_box()["height"] >= 4
    fire(page, "flexible", 200)

    (span,) = {milliseconds(text) for text in page.locator(".span").all_inner_texts()}
    for card in page.locator("section").all():
        widths = card.locator(".timeline div").evaluate_all("all => all.map(b => b.offsetWidth)")
        slowest = milliseconds(card.locator(".slowest").inner_text())
        lane = card.locator(".timeline").bounding_box()["width"]
        assert max(widths) == pytest.approx(lane * slowest / span, abs=3)
    check_layout(page, "lab-200")


def test_two_tabs(page, shop):
    other = page.context.new_page()
    other.goto("/lab/")
    expect(other.locator("#state")).to_have_text("missing")
    with redis.Redis.from_url(shop.env["REDIS_URL"]) as server:
        server.set(":1:lab:turn", "a third tab", ex=30)
        press_fire(page, "plain", 5)
        press_fire(other, "plain", 5)
        server.delete(":1:lab:turn")
    cards = {
        card.locator("h2").inner_text(): counts(card) for card in map(newest_card, (page, other))
    }
    assert cards.pop("plain, on a fresh key") == (0, 0, 0, 0)
    queries, ran, *_ = cards.pop("plain, on a missing key")
    assert queries == ran > 0

    prepare(page, "Let it go stale", "stale")
    expect(other.locator("#state")).to_have_text("stale")


def test_it_works_after_a_login_and_without_cookies(page):
    log_in(page.context.new_page())
    assert fire(page, "remember", 1) == (1, 1, 0, 0)
    page.context.clear_cookies()
    prepare(page, "Expire it", "missing")


def test_errors_show_in_the_servers_words(page, shop):
    with sales_table_missing(shop):
        assert fire(page, "plain", 3) == (3, 0, 0, 0)
    card, notice = newest_card(page), page.locator("#notice")
    expect(card).to_contain_text("3 failed. HTTP 500: OperationalError: no such table: shop_sale")
    expect(card.locator(".median")).to_have_text("none")

    fire(page, "flexible", 1)
    prepare(page, "Let it go stale", "stale")
    with sales_table_missing(shop):
        fire(page, "flexible", 3)
    expect(card.locator(".notes")).to_contain_text("The refresh failed: OperationalError")

    page.locator("form").evaluate("form => (form.noValidate = true)")
    press_fire(page, "plain", 201)
    expect(notice).to_contain_text(
        "HTTP 400: count: Ensure this value is less than or equal to 200"
    )
    check_layout(page, "lab-errors")

    page.context.add_cookies([{"name": "csrftoken", "value": "short", "url": page.url[:-4]}])
    press_fire(page, "plain")
    expect(notice).to_contain_text("HTTP 403: This form has expired")
    page.context.set_offline(True)
    press_fire(page, "plain")
    expect(notice).to_contain_text("The server did not answer")


def test_long_times_are_in_seconds(page):
    shown = page.evaluate("[0.0421, 9.99, 139.411].map(timeText)")
    assert shown == ["42 ms", "9990 ms", "139.4 s"]
