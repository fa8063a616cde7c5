"""The shop with no edit to a template. Run by tests/sites/test_sites.py."""

from django.core.cache import cache

from tests.sites.harness import Visitor
from tests.sites.learning import drop_other_settings, tour_while_it_learns
from tests.sites.oscar_shop.scenarios import (  # noqa: F401
    VISITORS,
    test_a_refused_quantity_is_shown_to_her_alone,
    test_adding_to_the_basket_from_a_hit_needs_her_own_token,
    test_each_hit_counts_as_a_view_and_is_remembered,
    urls,
)


def test_each_visitor_gets_hits(urls, cold, settings):  # noqa: F811
    drop_other_settings(settings)
    for url in urls:
        Visitor().client.get(url)  # for the thumbnails
    cache.clear()
    renders = tour_while_it_learns(Visitor(), urls)
    tallies = {name: make().tour(urls) for name, (make, _) in VISITORS.items()}
    print(f"\nOscar, renders per page while it learns: {renders:.2f}")
    print(*(f"Oscar, {name}: {tally} {tally.misses}" for name, tally in tallies.items()), sep="\n")
    for name, tally in tallies.items():
        assert tally.differences == {}, name
        assert tally.hit_rate >= 0.9, name
