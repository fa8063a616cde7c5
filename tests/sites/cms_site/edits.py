"""django CMS, with its own caches and no setting of ours. Run by tests/sites/test_sites.py."""

from statistics import fmean

import pytest
from django.contrib.auth.models import User

from django_stampede import invalidate_pages
from tests.sites.cms_site import content
from tests.sites.harness import Visitor, comparable, is_hit, other_process, page_for

EDITS = content.publish, content.change_a_plugin, content.move, content.restrict, content.unpublish
VIEWS_PER_EDIT = 15  # of each page, by guests
LEAST_HIT_RATE = 0.85


@pytest.fixture(scope="session")
def urls(database):
    """Also the one that a page will be moved to."""
    return [*content.create(), "/birds/trees-1/"]


def test_no_page_differs_after_any_edit_and_guests_keep_their_hits(urls, cold):
    guest, member = Visitor(), Visitor(User.objects.get(username="member"))
    with other_process() as editor, other_process(SITE_IS_UNCACHED="1") as uncached:

        def expected_for(visitor):
            return [uncached(page_for, url, visitor.client.cookies) for url in urls]

        def tour(visitor):
            return [visitor.client.get(url) for url in urls]

        member.client.get("/")  # for its language cookie
        tour(guest)
        before = expected_for(guest)
        for edit in EDITS:
            # Our copies are then made from the CMS's own page cache, with no query at all.
            invalidate_pages()
            tour(guest)
            editor(edit)

            expected = expected_for(guest)
            assert expected != before, edit.__name__
            before = expected
            tours = [tour(guest)]
            assert list(map(comparable, tour(member))) == expected_for(member), edit.__name__
            tours += [tour(guest) for _ in range(VIEWS_PER_EDIT - 1)]
            assert all(list(map(comparable, each)) == expected for each in tours), edit.__name__

            # A page is a miss after the edit, and again once the CMS has saved the member's menu.
            hits = [[is_hit(r) for r in each if r.status_code == 200] for each in tours]
            hit_rate = fmean(map(fmean, hits))
            print(f"\ndjango CMS, after {edit.__name__}: {hit_rate:.0%} hits", end="")
            assert all(map(all, hits[2:])) and hit_rate >= LEAST_HIT_RATE, edit.__name__
