"""With the middleware and no TRACK, its pages follow the database, and nothing else changes."""

import socket

import pytest
from django.core.cache import caches
from django.core.checks import run_checks
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponse

from django_stampede import cache_flexible, memoize
from django_stampede.middleware import FlexibleCacheMiddleware
from django_stampede.runtime.executors import drive
from django_stampede.runtime.primitives import Event
from django_stampede.stores.redis.store import RedisStore
from testproject.servers import free_port
from tests.support.callers import PATIENCE, eventually, never
from tests.support.site import MIDDLEWARE, is_hit, template
from tests.support.topologies import config_for
from tests.support.tracker import unsent_tables
from tests.support.tracking import name, rename
from tests.support.writers import report_a_write
from tests.tracking.library.models import Author


class OwnMiddleware(FlexibleCacheMiddleware):
    pass


@pytest.fixture
def through():
    return "middleware"


@pytest.fixture
def ann(transactional_db):
    Author.objects.create(name="Ann")


def text(site, url="/page/"):
    return site.get(url).content.decode()


def test_a_page_ends_with_a_write(site, ann):
    site.page(lambda request: name())
    assert (text(site), is_hit(site.get())) == ("Ann", True)
    rename()
    assert (text(site), is_hit(site.get())) == ("Bo", True)
    assert run_checks(tags=["caches"]) == []


@pytest.mark.parametrize("flavour", ["sync"])
def test_a_process_that_serves_no_page_reports_its_writes(site, ann, start_process):
    site.page(lambda request: name())
    site.get()
    assert is_hit(site.get())
    start_process(report_a_write).result()
    assert not is_hit(site.get())


@pytest.mark.parametrize("flavour", ["sync"])
@pytest.mark.parametrize("change", ["subclass", "another alias", "TRACK is False"])
def test_which_cache_is_tracked(site, ann, settings, configure, change):
    if change == "subclass":
        settings.MIDDLEWARE = [*settings.MIDDLEWARE[:-1], f"{__name__}.OwnMiddleware"]
    elif change == "another alias":
        default = settings.CACHES["default"]
        settings.CACHES = {"default": default, "pages": {**default, "VERSION": 2}}
        settings.STAMPEDE_PAGES = {"CACHE": "pages"}
        assert caches["default"].handle().runtime.tracker is None
    else:
        configure(TRACK=False)
    site.page(lambda request: name())
    site.get()
    rename()
    assert text(site) == ("Ann" if change == "TRACK is False" else "Bo")


def ways_to_cache(site, **options):
    cache, written = caches["default"], "".join(f" {k}={v}" for k, v in options.items())
    fragment = template(
        f"{{% load stampede %}}{{% cache_flexible 60 600 f{written} %}}{{{{ name }}}}"
        "{% endcache_flexible %}"
    )
    site.route(cache_flexible(60, 600, **options)(lambda request: HttpResponse(name())))
    memoized = memoize(60, **options)(name)
    return [
        lambda: cache.remember("remember", 60, name, **options),
        lambda: cache.flexible("flexible", (60, 600), name, **options),
        lambda: cache.remember_many(["a"], 60, lambda keys: {"a": name()}, **options)["a"],
        memoized,
        lambda: fragment.render({"name": name}),
        lambda: text(site),
    ]


@pytest.mark.parametrize("flavour", ["sync"])
@pytest.mark.parametrize(
    ("setting", "options", "after"),
    [({}, {}, "Ann"), ({}, {"track": True}, "Bo"), ({"TRACK": {}}, {}, "Bo")],
)
def test_the_rest_keep_their_lifetimes_unless_asked(site, ann, configure, setting, options, after):
    configure(**setting)
    ways = ways_to_cache(site, **options)
    assert [way() for way in ways] == ["Ann"] * 6
    rename()
    assert [way() for way in ways] == [after] * 6


@pytest.mark.parametrize(("flavour", "through"), [("sync", "decorator")])
def test_track_is_an_error_where_nothing_reports_writes(site, cache):
    *ways, _ = ways_to_cache(site, track=True)
    for way in (*ways, lambda: cache.refresh("k", 60, never, track=True)):
        with pytest.raises(ImproperlyConfigured, match=r'CACHES\["default"\].*"TRACK"'):
            way()
    assert site.get().exc_info[0].__name__ == "InvalidSettings"


@pytest.fixture
def with_middleware(settings, ann):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, MIDDLEWARE]


def test_wrong_cache_settings_fail_no_save(with_middleware, configure, caplog):
    configure(LEASE="soon")
    rename()
    assert name() == "Bo"
    assert "cannot be told of database writes" in caplog.text


def test_a_save_works_with_no_redis(with_middleware, configure):
    cache = configure(config_for(f"redis://127.0.0.1:{free_port()}"))
    rename()
    assert (name(), "library_author" in unsent_tables(cache)) == ("Bo", True)


def test_neither_a_save_nor_the_exit_waits_for_a_redis_that_never_answers(
    with_middleware, configure, monkeypatch
):
    monkeypatch.setattr("django_stampede.runtime.retrying.FIRST_ANSWER", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"redis://127.0.0.1:{silent.getsockname()[1]}"
        cache = configure(config_for(url, SOCKET_TIMEOUT=10))
        rename()
        cache.handle().runtime.shut_down()
        # The first command is still waiting for its timeout.
        assert not cache.handle().store.has_outage
        assert (name(), "library_author" in unsent_tables(cache)) == ("Bo", True)


def test_a_write_is_reported_once_a_slow_redis_answers(with_middleware, cache, monkeypatch):
    monkeypatch.setattr("django_stampede.runtime.retrying.FIRST_ANSWER", 0.01)
    sync_ledger, answer, reported = RedisStore.sync_ledger, Event(), set()

    async def slow(store, known, written, watched):
        assert answer.block(PATIENCE)
        reported.update(written)
        return drive(sync_ledger(store, known, written, watched))

    monkeypatch.setattr(RedisStore, "sync_ledger", slow)
    rename()
    assert not reported
    answer.set()
    eventually(lambda: not unsent_tables(cache))
    assert "library_author" in reported
