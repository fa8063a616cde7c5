"""A page's holes, fragments, tags and tables."""

import pytest
from django.contrib.auth.models import Group, User
from django.core.cache import cache, caches
from django.http import HttpResponse
from django.shortcuts import render

from django_stampede import add_tags, on_each_visit
from tests.support.explaining import causes, explain, line_of, page_view

calls = []


def remember(request, response):
    calls.append(request)


def test_holes_come_with_the_queries_of_a_hit(site, templates, settings):
    def view(request):
        response = render(request, "page.html", {"group": Group.objects.get()})
        on_each_visit(request, response, remember)
        return response

    Group.objects.create(name="readers")
    site.cached(view)
    templates(
        page="{% csrf_token %}{% nocache %}{{ user }}{% endnocache %}\n"
        "{% nocache group %}{{ group.name }}\n{{ group.permissions.count }}\n"
        "{% cache_flexible 60 60 size %}{{ group.user_set.count }}{% endcache_flexible %}"
        "{% endnocache %}"
    )
    page = explain()
    assert (page["verdict"], page["queries"], page["tables"]) == ("shared", 1, {"auth_group": 1})
    holes = {hole.pop("at"): hole for hole in page["holes"]}
    assert [*holes] == ["page.html:2", "page.html:1", "the CSRF token", f"{__name__}.remember"]
    assert holes["page.html:2"]["queries_by_line"] == {"page.html:2": 1, "page.html:3": 1}
    assert (holes["page.html:2"]["fragment_queries"], calls) == (1, [])


@pytest.mark.usefixtures("no_learning")
def test_warm_pages_and_fragments_hide_nothing(site, templates):
    site.cached(page_view)
    templates(
        page='{% load cache %}{% cache_flexible 60 60 menu tags="menus" %}{{ user }}'
        "{% endcache_flexible %}\n{% cache 60 own %}{{ request.COOKIES.theme }}{% endcache %}"
    )
    cold = explain()
    assert causes(cold) == {
        ("credentials", "user"): ["page.html:1"],
        ("cookie", "theme"): ["page.html:2"],
    }
    site.get()
    assert explain() == cold and cold["tags"] == {"menus": 1}


def test_a_fragment_that_is_not_stored_is_named(site, templates):
    site.cached(page_view)
    templates(
        page="{% cache_flexible 60 60 form %}\n{{ csrf_token|upper }}{% endcache_flexible %}\n"
        "{% cache_flexible 60 60 year %}{% now 'Y' as year %}{% endcache_flexible %}{{ year }}"
    )
    page = explain()
    assert causes(page) == {("csrf", ""): ["page.html:2"]}
    notes = causes(page, "note")
    assert (notes["fragment", "form"], notes["fragment", "year"]) == (
        ["page.html:1"],
        ["page.html:3"],
    )
    assert "passes the variable 'year'" in page["causes"][-1]["summary"]


def test_tracked_tables_include_a_warm_values_and_a_write_to_one_is_named(site, settings):
    def view(request):
        Group.objects.update(name="seen")
        add_tags("groups")
        cache.remember("users", 60, User.objects.count, tags="people")
        return HttpResponse(Group.objects.count())

    config = settings.CACHES["default"]
    settings.CACHES = {"default": {**config, "STAMPEDE": {"TRACK": {}}}}
    site.cached(view)
    cache.remember("users", 60, User.objects.count, tags="people")
    page = explain()
    assert (page["tracked"], [*page["tables"]]) == (True, ["auth_group", "auth_user"])
    assert page["tags"] == {"groups": 1, "people": 1}
    assert ("tracking", "auth.Group") in causes(page, "note")


def test_a_page_has_the_tags_that_its_fragment_adds(site, templates):
    site.cached(lambda request: render(request, "page.html", {"tag": lambda: add_tags("menu")}))
    templates(page="{% cache_flexible 60 60 menu %}{{ tag }}{% endcache_flexible %}")
    assert explain()["tags"] == {"menu": 1}


def test_a_cache_with_another_backend_and_a_counter_are_named(site, settings):
    def view(request):
        cache.get("ours")
        cache.incr("visits", ignore_key_check=True)
        return HttpResponse(caches["other"].get_or_set("k", "theirs"))

    other = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}
    settings.CACHES = {**settings.CACHES, "other": other}
    site.cached(view)
    assert causes(explain(), "stops", "note") == {
        ("other-cache", "other"): [line_of(view, "get_or_set")],
        ("write", "the cache key 'visits'"): [line_of(view, "incr")],
    }
    assert "get" not in vars(caches["other"])
