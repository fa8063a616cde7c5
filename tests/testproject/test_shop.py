"""The shop in testproject/, under gunicorn."""

import html
import re
import sqlite3
from contextlib import closing
from http.cookies import SimpleCookie
from urllib.parse import urlencode

import pytest

from testproject.lab.burst import request
from testproject.run import running_shop


@pytest.fixture(scope="module")
def shop():
    with running_shop(query_seconds=0.01) as shop:
        yield shop


class Visitor:
    def __init__(self, shop, language="en"):
        self.port, self.language, self.cookies = shop.port, language, SimpleCookie()

    def send(self, path, method="GET", body=None):
        headers = {
            "Accept-Language": self.language,
            "Content-Type": "application/x-www-form-urlencoded",
            "Cookie": "; ".join(f"{name}={c.coded_value}" for name, c in self.cookies.items()),
        }
        answer = request(self.port, path, method, body, headers)
        for cookie in answer.headers.get_all("Set-Cookie", ()):
            self.cookies.load(cookie)
        return answer

    def submit(self, path, action=None, status=302, **fields):
        token = re.findall(r'"csrfmiddlewaretoken" value="(\w+)"', self.send(path).text)[-1]
        answer = self.send(
            action or path, "POST", urlencode({**fields, "csrfmiddlewaretoken": token})
        )
        assert answer.status == status


@pytest.fixture(scope="module")
def editors(shop):
    english, german = Visitor(shop), Visitor(shop, "de")
    english.submit("/accounts/login/", username="demo", password="demo")
    german.cookies = english.cookies
    return english, german


def is_fresh_hit(answer):
    return re.fullmatch(r"stampede; hit; ttl=\d+", answer.headers["Cache-Status"])


def test_saving_a_product_reaches_its_value_fragment_and_page(shop):
    editor, english, german = Visitor(shop), Visitor(shop), Visitor(shop, "de")
    editor.submit("/accounts/login/", username="demo", password="demo")
    assert "Log out" in editor.send("/products/7/").text
    for visitor, words in ((english, "Log in"), (german, "Anmelden")):
        assert "Lamp 7" in visitor.send("/products/7/").text
        assert is_fresh_hit(again := visitor.send("/products/7/")) and words in again.text

    editor.submit("/products/7/edit/", name="Lantern", price="9")
    for visitor in (english, german):
        page = visitor.send("/products/7/").text
        assert is_fresh_hit(visitor.send("/products/7/"))
        assert "<h1>Lantern</h1>" in page and "demo" not in page and "Saved" not in page
    assert is_fresh_hit(hers := editor.send("/products/7/"))
    assert all(part in hers.text for part in ("<h1>Lantern</h1>", "Saved Lantern.", "demo <button"))
    assert "Saved" not in editor.send("/products/7/").text


def test_the_language_switch_works_from_a_cached_page(shop):
    for language in ("en", "de"):
        Visitor(shop, language).send("/products/8/")
    visitor = Visitor(shop)
    assert is_fresh_hit(visitor.send("/products/8/"))
    visitor.submit("/products/8/", "/i18n/setlang/", language="de", next="/products/8/")
    assert is_fresh_hit(page := visitor.send("/products/8/")) and "Anmelden" in page.text


@pytest.mark.slow
def test_the_first_visitor_after_warming_the_sitemap_gets_a_hit(shop):
    base = f"http://localhost:{shop.port}"
    summary = shop.manage("warm_cache", "--sitemap=/sitemap.xml", f"--base-url={base}")
    assert "Warmed 500, skipped 0, failed 0" in summary
    host = {"Host": f"localhost:{shop.port}"}
    assert is_fresh_hit(request(shop.port, "/products/499/", headers=host))


def phrases(answer):
    page = re.sub(r"<(style|script)>.*?</\1>", "", answer.text, flags=re.DOTALL)
    return {html.unescape(text).strip() for text in re.split(r"<[^>]*>", page)} - {""}


@pytest.mark.parametrize(
    "path",
    ["/", "/products/", "/products/9/", "/products/9/edit/", "/accounts/login/", "/products/999/"],
)
def test_each_page_is_translated_and_has_a_heading_and_a_viewport(editors, path):
    english, german = (editor.send(path) for editor in editors)
    for answer in (english, german):
        assert answer.text.count("<h1>") == 1 and 'name="viewport"' in answer.text
    alike = {
        text
        for text in phrases(english) & phrases(german)
        if not re.match(r"Lamp \d|Lantern|Laterne", text)
    }
    assert alike <= {"English", "Deutsch", "demo", "Name:"}


def test_a_german_editor_gets_german_answers(editors):
    _, german = editors
    german.submit("/products/10/edit/", name="Laterne", price="9.5")
    assert {"Laterne wurde gespeichert.", "9,50 €"} <= phrases(german.send("/products/10/"))
    assert "Dieses Formular ist abgelaufen" in phrases(german.send("/products/10/edit/", "POST"))


@pytest.mark.parametrize("price", ["-0.01", "NaN", "1e9", ""])
@pytest.mark.slow
def test_a_wrong_price_is_refused(editors, price):
    english, _ = editors
    english.submit("/products/11/edit/", status=200, name="Lamp 11", price=price)
    assert "21.00 €" in english.send("/products/11/").text


def test_the_database_refuses_a_negative_price_too(shop):
    with (
        closing(sqlite3.connect(shop.env["SHOP_DATABASE"])) as database,
        pytest.raises(sqlite3.IntegrityError, match="price_not_negative"),
    ):
        database.execute("UPDATE shop_product SET price = -1")
