import threading

import pytest
from django.contrib.auth.models import Group, User
from django.core.exceptions import ImproperlyConfigured
from django.template import TemplateSyntaxError
from django.utils import timezone, translation
from django.utils.functional import SimpleLazyObject
from django.utils.safestring import mark_safe

from django_stampede import invalidate_fragment
from tests.support.callers import Loader, results, spawn, together
from tests.support.site import template


def fragment(arguments="60 600 side", body="{{ load }}", before=""):
    block = f"{{% cache_flexible {arguments} %}}{body}{{% endcache_flexible %}}"
    return template("{% load stampede %}" + before + block)


def test_a_burst_renders_once_and_output_is_escaped_once(cache):
    load = Loader("<b>")
    assert set(results(together(10, lambda: fragment().render({"load": load})))) == {"&lt;b&gt;"}
    assert load.runs == 1


def test_the_winner_refreshes_on_its_own_thread_and_the_others_get_stale(cache):
    fragment().render({"load": "old"})
    invalidate_fragment("side", soft=True)
    load = Loader(lambda: threading.get_ident(), held=True)
    winner = spawn(lambda: (fragment().render({"load": load}), str(threading.get_ident())))
    load.wait_until_running()
    assert fragment().render({"load": "unused"}) == "old"
    load.finish()
    assert len(set(winner.result())) == 1


def test_vary_values_are_keyed_unambiguously(cache):
    pairs = [
        ("a:b", "c"),
        ("a", "b:c"),
        (1, ""),
        ("1", ""),
        (User(pk=1), ""),
        (Group(pk=1), ""),
        (User(pk=2), ""),
    ]
    cached = fragment("60 600 side a b")
    got = [cached.render({"a": a, "b": b, "load": n}) for n, (a, b) in enumerate(pairs)]
    assert got == [str(n) for n in range(len(pairs))]
    assert cached.render({"a": SimpleLazyObject(lambda: User(pk=1, username="x")), "b": ""}) == "4"
    assert cached.render({"a": mark_safe("a"), "b": "b:c"}) == "1"
    with pytest.raises(TemplateSyntaxError, match="QuerySet"):
        cached.render({"a": User.objects.all(), "b": ""})


def test_each_language_and_zone_has_its_own_and_invalidation_reaches_all(cache):
    def render_all(value):
        outputs = []
        for language, zone in [("en", "UTC"), ("de", "UTC"), ("en", "Asia/Tokyo")]:
            with translation.override(language), timezone.override(zone):
                outputs.append(fragment("60 600 side 7").render({"load": f"{value}{len(outputs)}"}))
        return outputs

    assert render_all("a") == ["a0", "a1", "a2"]
    invalidate_fragment("side", 8)
    assert render_all("b") == ["a0", "a1", "a2"]
    invalidate_fragment("side", 7)
    assert render_all("c") == ["c0", "c1", "c2"]


@pytest.mark.parametrize("before", ["", "{% if csrf_token %}{% endif %}"])
def test_a_fragment_with_the_csrf_token_is_not_stored(cache, rf, before):
    cached = fragment(body="{% csrf_token %}", before=before)
    assert len({cached.render({}, rf.get("/")) for _ in range(3)}) == 3


def test_a_fragment_with_the_nonce_is_not_stored(cache, rf):
    for nonce in ("first-nonce", "second-nonce"):
        request = rf.get("/")
        request._csp_nonce = nonce
        assert fragment().render({"load": nonce}, request) == nonce


def test_arguments_may_be_variables(cache):
    cached = fragment('fresh None side using=alias jitter="10%" tags=labels')
    context = {"fresh": "600", "alias": "default", "labels": ["t"]}
    assert [cached.render({**context, "load": n}) for n in (1, 2)] == ["1", "1"]
    (key,) = cache.keys("*")
    assert 580 < cache.inspect(key).fresh_for <= 660
    cache.invalidate_tags("t")
    assert cached.render({**context, "load": 3}) == "3"


@pytest.mark.parametrize(
    "arguments",
    [
        "60 side",
        "600 60 side",
        "60 side pk",
        "60 600 side usng='x'",
        "60 600 side jitter=0.5",
        "60 600 side tags=7",
    ],
)
def test_wrong_arguments_show_the_right_form(cache, arguments):
    with pytest.raises(TemplateSyntaxError, match="cache_flexible fresh total name"):
        fragment(arguments).render({})


def test_a_dummy_cache_just_renders_and_another_backend_is_named(settings):
    settings.CACHES = {"default": {"BACKEND": "django.core.cache.backends.dummy.DummyCache"}}
    assert [fragment().render({"load": n}) for n in (1, 2)] == ["1", "2"]
    settings.CACHES = {"default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}}
    with pytest.raises(ImproperlyConfigured, match="StampedeCache"):
        fragment().render({})


def test_a_failed_refresh_leaves_the_rest_of_the_page_escaped(cache):
    page = template(
        "{% load stampede %}{% cache_flexible 60 600 side %}{% autoescape off %}{{ load }}"
        "{% endautoescape %}{% endcache_flexible %}|{{ q }}"
    )
    page.render({"load": "old"})
    invalidate_fragment("side", soft=True)
    assert page.render({"load": Loader(KeyError()), "q": "<i>"}) == "old|&lt;i&gt;"
