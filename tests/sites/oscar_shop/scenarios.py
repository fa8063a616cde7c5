"""Run by tests/sites/test_sites.py."""

import re
from copy import deepcopy

import pytest
from django.contrib.auth.models import User
from django.core.cache import cache
from django.urls import reverse
from oscar.core.loading import get_model
from sorl.thumbnail.models import KVStore

from django_stampede.fragments.tag import CacheFlexibleNode
from tests.sites import explained, recipe
from tests.sites.harness import Visitor, comparable, is_hit, opened, token_in, warm
from tests.sites.oscar_shop import content, stock
from tests.sites.oscar_shop.content import Product
from tests.support.explaining import report


@pytest.fixture(scope="session")
def urls(database):
    return opened(content.create())


def product(title="Black 1"):
    return Product.objects.get(title=title)


def logged_in(name):
    return Visitor(User.objects.get(username=name))


def add_to_basket(visitor, item, token, quantity=1):
    fields = {"quantity": quantity, "csrfmiddlewaretoken": token}
    return visitor.client.post(reverse("basket:add", args=[item.pk]), fields)


def with_a_basket(visitor):
    for item in (product("Black 1"), product("Clay 4")):
        token = token_in(visitor.client.get(item.get_absolute_url()))
        assert add_to_basket(visitor, item, token).status_code == 302
    return visitor


VISITORS = {
    "first visit": lambda: Visitor(before_each_page=Visitor.forget_cookies),
    "with a basket": lambda: with_a_basket(Visitor()),
    "logged in, with a basket": lambda: with_a_basket(logged_in("customer")),
    "with a message": lambda: Visitor(before_each_page=Visitor.leave_message),
    "editor": lambda: logged_in("editor"),
}
# Queries per page with by_hand/oscar.md, which also caches fragments inside its holes.
BY_HAND = {
    "first visit": 1.5,
    "with a basket": 26.7,
    "logged in, with a basket": 37.7,
    "with a message": 13.8,
    "editor": 27.3,
}
# And without those fragments. The learned holes are measured against these.
BY_HAND_HOLES_ALONE = {
    "first visit": 2.2,
    "with a basket": 36.4,
    "logged in, with a basket": 46.5,
    "with a message": 22.1,
    "editor": 35.3,
}


def without_fragments(monkeypatch):
    monkeypatch.setattr(CacheFlexibleNode, "render", lambda tag, c: tag.nodelist.render(c))


def test_each_visitor_gets_hits_that_equal_her_uncached_pages(urls, cold):
    warm(urls)
    tallies = {name: make().tour(urls) for name, make in VISITORS.items()}
    print("", *(f"Oscar, {name}: {tally}" for name, tally in tallies.items()), sep="\n")
    for name, tally in tallies.items():
        assert tally.differences == {}, name
        assert tally.misses.keys() <= {product(content.SOLD_OUT).get_absolute_url()}, name
        assert tally.queries_per_page == pytest.approx(BY_HAND[name], abs=0.5), name


def test_what_the_holes_cost_without_their_fragments(urls, cold, monkeypatch):
    without_fragments(monkeypatch)
    warm(urls)
    queries = {name: make().queries_per_page(urls) for name, make in VISITORS.items()}
    print("", *(f"Oscar, holes alone, {n}: {q:.1f} queries" for n, q in queries.items()), sep="\n")
    assert queries == pytest.approx(BY_HAND_HOLES_ALONE, abs=0.5)


def test_the_recipes_templates_give_what_oscars_own_do(urls, settings):
    visitor = with_a_basket(logged_in("editor"))
    pages = [urls[0], urls[2], product("Black 2").get_absolute_url()]

    def words():
        return [" ".join(comparable(visitor.uncached(url)[0])).split() for url in pages]

    with_the_recipe, engine = words(), deepcopy(settings.TEMPLATES[0])
    settings.TEMPLATES = [{**engine, "DIRS": []}]
    assert words() == with_the_recipe


def test_adding_to_the_basket_from_a_hit_needs_her_own_token(urls, cold):
    warm([url := product().get_absolute_url()])
    ann, bob = Visitor(), Visitor()
    assert is_hit(anns := ann.client.get(url)) and is_hit(bobs := bob.client.get(url))
    assert add_to_basket(ann, product(), token_in(bobs)).status_code == 403
    assert add_to_basket(ann, product(), token_in(anns), quantity=7).status_code == 302
    assert is_hit(anns := ann.client.get(url)) and is_hit(bobs := bob.client.get(url))
    assert "£10.50" in anns.text and "added to your basket" in anns.text
    assert "£10.50" not in bobs.text and "added to your basket" not in bobs.text


def test_a_refused_quantity_is_shown_to_her_alone(urls, cold):
    warm([url := product().get_absolute_url()])
    ann = Visitor()
    add_to_basket(ann, product(), token_in(ann.client.get(url)), quantity=777)
    assert Visitor().tour([url]).misses == {}
    hers = ann.tour([url])
    assert hers.differences == {} and list(hers.misses) == [url]
    assert ann.tour([url]).misses == {}


def test_each_hit_counts_as_a_view_and_is_remembered(urls, cold):
    first, second = product("Green 5"), product("Clay 5")  # neither recommends the other
    warm([first.get_absolute_url(), second.get_absolute_url()])
    record, client = (
        get_model("analytics", "ProductRecord").objects.get(product=first),
        Visitor().client,
    )
    views = record.num_views
    assert is_hit(client.get(first.get_absolute_url()))
    record.refresh_from_db()
    assert record.num_views == views + 1
    assert is_hit(page := client.get(second.get_absolute_url())) and "Green 5" in page.text


def sample(urls):
    """A category, and a product without and with a review."""
    return urls[2], *(product(title).get_absolute_url() for title in ("Black 1", "Black 2"))


def test_on_the_stock_shop_explain_cache_names_each_edit_of_the_recipe(
    urls, cold, settings, monkeypatch
):
    pages, pieces = settings.STAMPEDE_PAGES, dict(recipe.pieces("oscar.md"))
    stock.undo_the_recipe(settings, monkeypatch)
    found = report(*sample(urls))

    advised, holes = explained.lines_to_wrap(found), list(stock.holes_of_the_recipe())
    assert len(holes) == 12
    assert [name for name, lines in holes if lines.isdisjoint(advised.get(name, ()))] == []

    methods = re.findall(r"^    def (\w+)", pieces["caching.py"], re.MULTILINE)
    functions = {place["function"] for place in explained.places(found, "An installed package")}
    assert functions == {*methods, stock.PROCESSOR.rpartition(".")[2]}
    assert explained.places(found, "lazy") == []

    advice = explained.advice(found)
    keys = pages.keys() - {"BYPASS_IF", "LEARN_HOLES"}
    assert [key for key in keys if f'["{key}"]' not in advice] == []
    assert all(f"add {name!r} to" in advice for name in pages["SHARED_ATTRIBUTES"])


def test_on_the_stock_shop_it_names_the_written_tables(urls, cold, settings, monkeypatch):
    stock.undo_the_recipe(settings, monkeypatch)
    KVStore.objects.all().delete()  # so that thumbnails are still to be made
    cache.clear()
    User.objects.create(username="newcomer")  # who has no basket yet
    found = report(*sample(urls), "--user=newcomer")
    written = {c["name"].partition(".")[0] for c in found["causes"] if c["detail"] == "tracking"}
    assert written == {"basket", "thumbnail"}


def templates_with_fragments():
    """Oscar's, and so without the recipe's own same_for_guests.html."""
    names = [
        name
        for name, code in recipe.pieces("oscar.md")
        if re.search(r"cache_flexible|for_guests", code) and name.startswith("templates/oscar/")
    ]
    assert len(names) == 5
    return names


def test_it_names_the_queries_in_holes_that_the_recipes_fragments_spare(urls, cold, monkeypatch):
    history = f"--header=Cookie: oscar_history=[{product('Clay 1').pk}]"
    without_fragments(monkeypatch)
    holes = report(*sample(urls), history)["holes"]
    lines = " ".join(
        line for hole in holes for line in (*hole["queries_by_line"], hole["at"]) if hole["queries"]
    )
    names = (name.removeprefix("templates/") for name in templates_with_fragments())
    assert [name for name in names if f"{name}:" not in lines] == []


def test_after_the_recipe_it_asks_for_no_more(urls, cold):
    warm(sample(urls))
    logged_in("editor").client.get(urls[0])  # for the thumbnails in her basket
    found = report(*sample(urls), "--user=editor")
    assert {page["detail"] for page in found["pages"]} == {""}
    assert [cause["name"] for cause in found["causes"]] == ["add_to_basket_form_post_data_#"]
