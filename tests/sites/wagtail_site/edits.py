"""Tracking on the Wagtail site. Run by tests/sites/test_sites.py."""

import random

import pytest
from django.contrib.auth.models import User
from wagtail.models import Page, PageViewRestriction

from tests.sites.harness import Visitor, opened, warm
from tests.sites.wagtail_site import content
from tests.sites.wagtail_site.models import ArticlePage, Footer


@pytest.fixture(scope="session")
def urls(database):
    """The home page, the form and the first section, and an article from elsewhere."""
    every = opened(content.create())
    return [*every[:8], *every[-2:]]


def public_articles():
    return ArticlePage.objects.live().public().order_by("pk")


def publish(page, word):
    page.title = f"{page.title} {word}"
    page.save_revision().publish()


def unpublish(page, word):
    page.unpublish()


def make_private(page, word):
    PageViewRestriction.objects.create(page=page, restriction_type=PageViewRestriction.LOGIN)


def edit_the_snippet(page, word):
    footer = Footer.objects.get()
    footer.text = f"Open {word}"
    footer.save()


def change_the_menu(page, word):
    page.show_in_menus = not page.show_in_menus
    page.save_revision().publish()


def test_logging_in_and_saving_a_draft_outdate_no_page(urls, cold):
    warm(urls)
    editor = Visitor(user := User.objects.get(username="editor"))
    (page := ArticlePage.objects.first()).title = "A draft"
    page.save_revision(user=user, log_action=True)
    assert Page.objects.get(pk=page.pk).draft_title == "A draft"
    for visitor in (Visitor(), editor):
        tally = visitor.tour(urls)
        assert (tally.differences, tally.misses) == ({}, {})


def test_no_page_differs_after_any_edit(urls, cold):
    rng = random.Random(1)
    edits = [publish, unpublish, make_private, edit_the_snippet, change_the_menu]
    warm(urls)
    visitors = Visitor(), Visitor(User.objects.get(username="reader"))
    for number, edit in enumerate([*rng.sample(edits, len(edits)), *rng.choices(edits, k=2)]):
        page = rng.choice([p for p in public_articles() if p.url in urls])
        edit(page, f"edit{number}")
        tally = visitors[0].tour(urls)
        assert tally.misses and tally.differences == {}, edit.__name__
        tally = visitors[1].tour([page.url, *rng.sample(urls, 1)])
        assert tally.differences == {}, edit.__name__
    assert visitors[0].tour([p.url for p in public_articles() if p.url in urls]).misses == {}
