import io
import re

import pytest
from django.core.cache import caches
from django.core.management import BaseCommand, CommandError, call_command
from django.http import HttpResponse
from django.urls import path

from django_stampede import cache_flexible
from django_stampede.management.commands.purge_cache import Command
from django_stampede.testing import assert_cache_status, capture_refreshes
from testproject.servers import ROOT, free_port
from tests.support.topologies import config_for

LOCMEM = "django_stampede.locmem.LocMemStampedeCache"


@cache_flexible(60, 600, tags="page")
def page(request, name):
    return HttpResponse(name)


urlpatterns = [path("<name>/", page)]


def purge(*args, **options):
    call_command("purge_cache", *args, stdout=(out := io.StringIO()), stderr=out, **options)
    return out.getvalue().splitlines()


@pytest.fixture
def filled(cache, client, settings):
    settings.ROOT_URLCONF = __name__
    for name in "abc":
        client.get(f"/{name}/")
        cache.put(name, 1, (60, 600), tags=f"tag-{name}")
    return cache


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(
    ("args", "pages", "keys"),
    [
        (["--url=/a/", "--url=http://testserver/b/"], "ab", ""),
        (["--tag=tag-a", "--tag=page"], "abc", "a"),
        (["--key=a", "--key=b", "--url=/c/"], "c", "ab"),
        (["--pages"], "abc", ""),
    ],
)
def test_it_purges_what_is_named_and_no_more(filled, client, args, pages, keys, soft):
    said = purge(*args, soft=soft)
    assert [line.split()[0] for line in said] == ["Marked" if soft else "Purged"] * len(args)
    for name in "abc":
        with capture_refreshes():
            status = ("stale" if soft else "stored") if name in pages else "hit"
            assert_cache_status(client.get(f"/{name}/"), status)
        state = ("stale" if soft else "missing") if name in keys else "fresh"
        assert filled.inspect(name).state == state


def test_it_says_when_a_key_was_not_there_and_escapes_it(cache):
    assert purge(key="\x1b[2J") == [r"Did not find the key '\x1b[2J' in the cache 'default'."]


@pytest.mark.parametrize(
    ("url", "sentence"),
    [
        ("/a/", "Purged the URL '/a/' from the cache 'default'."),
        ("/a", "Purged the URL '/a' as '/a/' from the cache 'default'."),
        ("/*", "Purged 3 paths that match '/*' from the cache 'default'."),
        ("/a*", "Purged 1 path that matches '/a*' from the cache 'default'."),
        ("/d/", "Did not find the URL '/d/' in the cache 'default'."),
        ("/d/*", "Did not find the URL '/d/*' in the cache 'default'."),
        (
            "/a/b/",
            "Did not find the URL '/a/b/' in the cache 'default'. It is no route of this site.",
        ),
        (
            "http://tpyo.invalid/a/",
            "Did not find the URL 'http://tpyo.invalid/a/' in the cache 'default'. Its host is not "
            "in ALLOWED_HOSTS.",
        ),
    ],
)
def test_it_says_what_a_url_matched(filled, url, sentence):
    assert purge(url=url) == [sentence]


def test_all_problems_are_named_before_anything_is_purged(filled):
    bad = "--url=news", "--url=http://[", "--tag=", "--key=", "--key=\udcff", "--cache=defualt"
    with pytest.raises(CommandError, match="Did you mean 'default'") as raised:
        purge("--key=a", *bad)
    assert (len(str(raised.value).splitlines()), raised.value.returncode) == (1 + len(bad), 2)
    with pytest.raises(CommandError, match="neither a URL"):
        purge("--key=a", "--url=news")
    with pytest.raises(CommandError, match="Name a URL"):
        purge("--soft")
    assert filled.get("a") == 1


@pytest.mark.parametrize(
    "args", ["--url=/a/", "--url=/a*", "--tag=a", "--key=a", "--key=a --soft", "--pages"]
)
@pytest.mark.parametrize("on_outage", ["compute", "memory"])
def test_it_fails_when_redis_is_away_whatever_the_site_ignores(configure, args, on_outage):
    away = config_for(f"redis://127.0.0.1:{free_port()}", IGNORE_EXCEPTIONS=True)
    configure(away, ON_OUTAGE=on_outage)
    with pytest.raises(CommandError, match="Could not purge") as raised:
        purge(*args.split())
    assert raised.value.returncode == 1


def test_the_manual_has_each_option():
    parser = Command().create_parser("manage.py", "purge_cache")
    own = set(re.findall(r"--[a-z-]+", parser.format_usage()))
    own -= set(re.findall(r"--[a-z-]+", BaseCommand().create_parser("", "").format_usage()))
    assert (
        set(re.findall(r"^\| `(--[a-z-]+)", (ROOT / "docs/invalidation.md").read_text(), re.M))
        == own
    )


def test_with_several_caches(settings, cache):
    settings.CACHES = {
        **settings.CACHES,
        "pages": {"BACKEND": LOCMEM, "LOCATION": "purged"},
        "off": {"BACKEND": "django.core.cache.backends.dummy.DummyCache"},
        "foreign": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"},
    }
    settings.STAMPEDE_PAGES = {"CACHE": "pages"}
    both = caches["default"], caches["pages"]
    for each in both:
        each.put("key", 1, 60, tags="tag")
    assert "other processes keep theirs" in purge("--key=key", "--cache=pages")[0]
    assert [each.get("key") for each in both] == [1, None]
    both[1].put("key", 1, 60, tags="tag")
    purge("--tag=tag")
    assert [each.get("key") for each in both] == [None, None]
    assert "DummyCache" in purge("--pages", "--cache=off")[0]
    with pytest.raises(CommandError, match="'foreign' is a LocMemCache"):
        purge("--pages", "--cache=foreign")
