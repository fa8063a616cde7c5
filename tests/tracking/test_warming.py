import pytest
from django.core.management import call_command

from django_stampede import warmer
from tests.support.site import is_hit
from tests.support.tracker import ledger_keys
from tests.support.tracking import name, rename, title
from tests.tracking.library.models import Author

pytestmark = pytest.mark.usefixtures("ann")


@pytest.fixture(autouse=True)
def no_other_warmers(monkeypatch):
    monkeypatch.setattr("django_stampede.ops.warm.registry._warmers", {})


def test_warmed_keys_follow_what_their_callback_and_their_warmer_read(cache):
    @warmer(60)
    def keys():
        yield "title", title
        yield "own query", name
        for author in Author.objects.all():
            yield "loaded", lambda author=author: author.name

    @warmer(60, track=False)
    def exempt():
        yield "exempt", name

    call_command("warm_cache", verbosity=0)
    names = ["own query", "loaded", "exempt"]
    assert cache.get_many(names) == dict.fromkeys(names, "Ann")
    rename()
    assert cache.get_many([*names, "title"]) == {"exempt": "Ann", "title": "Rain"}


def test_the_first_warming_of_an_empty_redis_stores_its_keys(cache, server):
    @warmer(60)
    def keys():
        for author in Author.objects.all():
            yield "loaded", lambda author=author: author.name

    assert server.delete(*ledger_keys(cache))
    call_command("warm_cache", verbosity=0)
    assert cache.get("loaded") == "Ann"


def test_a_row_that_changed_since_the_warmer_loaded_it_is_not_kept(cache):
    @warmer(60)
    def keys():
        author = Author.objects.get()
        rename()
        yield "loaded", lambda: author.name

    call_command("warm_cache", verbosity=0)
    assert cache.get("loaded") is None


@pytest.mark.parametrize("flavour", ["sync"])
def test_a_warmed_page_is_tracked(site):
    site.page(lambda request: name())
    call_command("warm_cache", "--base-url=http://testserver", url=["/page/"], verbosity=0)
    assert is_hit(site.get())
    rename()
    assert site.get().content == b"Bo"
