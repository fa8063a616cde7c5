"""Tracking on the Oscar shop. Run by tests/sites/test_sites.py."""

import random

import pytest
from django.contrib.auth.models import User
from django.db.models import F

from tests.sites.harness import Visitor, opened, warm
from tests.sites.oscar_shop import content
from tests.sites.oscar_shop.content import Product
from tests.sites.oscar_shop.scenarios import product, with_a_basket

EDITED = "Iron 2", "Iron 3", "Iron 4"


@pytest.fixture(scope="session")
def urls(database):
    """Two listings, and five products that recommend each other."""
    every = opened(content.create())
    return [every[1], every[7], *every[-5:]]


def change_the_price(item):
    item.stockrecords.update(price=F("price") + 7)


def sell_out(item):
    item.stockrecords.get().allocate(100)


def restock(item):
    record = product(content.SOLD_OUT).stockrecords.get()
    record.num_in_stock += 3
    record.save()


def rename(item):
    item.title += " de luxe"
    item.save()


def unpublish(item):
    item.is_public = False
    item.save()


def change_the_menu(item):
    category = item.categories.get().get_root()
    category.name += " and more"
    category.save()


def review(item):
    fields = {"title": "Poor", "body": "Chipped.", "score": 1, "name": "Al", "email": "a@b.example"}
    item.reviews.create(status=content.Review.APPROVED, **fields)


def test_logging_in_and_filling_a_basket_outdate_no_page(urls, cold):
    warm(urls)
    customer = with_a_basket(Visitor(User.objects.get(username="customer")))
    for visitor in (with_a_basket(Visitor()), customer):
        tally = visitor.tour(urls)
        assert tally.differences == {}
        assert tally.misses.keys() <= {product(content.SOLD_OUT).get_absolute_url()}


def test_an_order_shows_at_once_and_ends_only_the_pages_with_its_product(urls, cold):
    item = product("Iron 5")
    showing = [item.get_absolute_url(), product("Iron 4").get_absolute_url(), urls[1]]
    other = product("Black 1")
    others = [other.get_absolute_url(), other.categories.get().get_absolute_url()]
    warm([*showing, *others])
    sell_out(item)
    tally = Visitor(before_each_page=Visitor.forget_cookies).tour([*showing, *others])
    assert (tally.differences, list(tally.misses)) == ({}, showing)


def test_no_page_differs_after_any_edit(urls, cold):
    rng = random.Random(1)
    edits = [change_the_price, sell_out, restock, rename, unpublish, change_the_menu, review]
    rng.shuffle(edits)
    warm(urls)
    visitors = Visitor(), with_a_basket(Visitor(User.objects.get(username="customer")))
    for edit in edits:
        edit(
            item := rng.choice(
                Product.objects.filter(is_public=True, title__in=EDITED).order_by("pk")
            )
        )
        tally = visitors[0].tour(urls)
        assert len(tally.misses) > 1 and tally.differences == {}, edit.__name__
        tally = visitors[1].tour([item.get_absolute_url()])
        assert tally.differences == {}, edit.__name__
