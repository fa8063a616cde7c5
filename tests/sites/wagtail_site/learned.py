"""The site with no edit to a template. Run by tests/sites/test_sites.py."""

from django.core.cache import cache

from tests.sites.harness import warm
from tests.sites.learning import assert_no_other_settings, tour_while_it_learns
from tests.sites.wagtail_site.scenarios import (  # noqa: F401
    BY_HAND,
    VISITORS,
    logged_in,
    test_a_private_page_is_not_shared,
    test_an_editors_misses_fill_the_cache_with_nothing_of_hers,
    test_only_an_editor_gets_the_user_bar_and_it_is_for_the_page_shown,
    test_the_form_can_be_sent_from_a_hit,
    test_verify_cache_finds_hits_and_no_difference,
    urls,
)


def test_each_visitor_gets_hits_as_cheap_as_with_written_holes(urls, cold, settings):  # noqa: F811
    assert_no_other_settings(settings)
    warm(urls)  # for the thumbnails
    cache.clear()
    renders = tour_while_it_learns(logged_in("reader"), urls) / len(urls)
    tallies = {name: make().tour(urls) for name, make in VISITORS.items()}
    print(f"\nWagtail, renders per page while it learns: {renders:.2f}")
    print(*(f"Wagtail, {name}: {tally}" for name, tally in tallies.items()), sep="\n")
    assert renders <= 2
    for name, tally in tallies.items():
        assert (tally.differences, tally.misses) == ({}, {}), name
        assert tally.queries_per_page <= BY_HAND[name] + 1, name
