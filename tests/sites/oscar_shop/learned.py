"""The shop with no edit to a template. Run by tests/sites/test_sites.py."""

from django.core.cache import cache

from tests.sites.harness import Visitor
from tests.sites.learning import assert_no_other_settings, tour_while_it_learns
from tests.sites.oscar_shop.content import SOLD_OUT
from tests.sites.oscar_shop.scenarios import (  # noqa: F401
    BY_HAND,
    BY_HAND_HOLES_ALONE,
    VISITORS,
    logged_in,
    product,
    test_a_refused_quantity_is_shown_to_her_alone,
    test_adding_to_the_basket_from_a_hit_needs_her_own_token,
    test_each_hit_counts_as_a_view_and_is_remembered,
    urls,
    with_a_basket,
)


def test_each_visitor_gets_hits(urls, cold, settings):  # noqa: F811
    assert_no_other_settings(settings)
    customer = with_a_basket(logged_in("customer"))
    Visitor().queries_per_page(urls)  # for the thumbnails
    cache.clear()
    sold_out = product(SOLD_OUT).get_absolute_url()  # only guests can share that page
    renders = tour_while_it_learns(customer, [url for url in urls if url != sold_out])
    renders += tour_while_it_learns(Visitor(), [sold_out])
    renders /= len(urls)
    tallies = {name: make().tour(urls) for name, make in VISITORS.items()}
    print(f"\nOscar, renders per page while it learns: {renders:.2f}")
    print(*(f"Oscar, {name}: {tally}" for name, tally in tallies.items()), sep="\n")
    assert renders <= 2
    for name, tally in tallies.items():
        assert tally.differences == {}, name
        assert tally.hit_rate >= 0.9, (name, tally.misses)
        assert tally.queries_per_page <= BY_HAND_HOLES_ALONE[name] + 2, name
    # The others get recently viewed products, which only the written fragments make cheap.
    assert tallies["first visit"].queries_per_page <= BY_HAND["first visit"] + 2
