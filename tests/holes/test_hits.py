"""What hits on one page have in common, and what they must not."""

from tests.support.holes import page_from
from tests.support.site import is_hit


def test_a_block_that_changes_its_argument_changes_no_later_visitors(site):
    source = "{% nocache data %}{{ data.sizes.pop }}{% endnocache %}"
    page_from(site, source, {"data": lambda: {"sizes": [1, 2, 3]}})
    _, *hits = (site.get() for _ in range(4))
    assert [(is_hit(hit), hit.text) for hit in hits] == [(True, "3")] * 3


def test_a_variable_that_one_block_sets_is_not_seen_by_the_next(site):
    source = "{% nocache %}[{{ mine }}]{% firstof 'set' as mine %}{% endnocache %}"
    page_from(site, source * 2)
    assert [site.get().text for _ in range(3)] == ["[][]"] * 3
