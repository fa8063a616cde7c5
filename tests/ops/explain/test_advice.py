"""Advice that goes beyond one cause of one page: TRACK's entries and fragments."""

import pytest
from django.contrib.auth.models import Group, User
from django.shortcuts import render

from tests.support.explaining import causes, explain, line_of, report


def counting(get_response):
    def middleware(request):
        if request.path == "/counted/":
            Group.objects.create(name="seen")
        return get_response(request)

    return middleware


def groups_view(request):
    return render(request, "page.html", {"groups": Group.objects})


@pytest.mark.parametrize(
    ("track", "is_named"),
    [(None, True), ({}, True), ({"IGNORE": ["auth"]}, False), ({"MAX_LAG": {"auth": 5}}, False)],
)
def test_one_pages_write_is_named_if_another_reads_the_table(site, settings, track, is_named):
    settings.CACHES = {"default": {**settings.CACHES["default"], "STAMPEDE": {"TRACK": track}}}
    site.outer(counting)
    site.page(at="counted/")
    site.page(lambda request: str(Group.objects.count()))
    key = "tracking", "auth.Group"
    assert key not in causes(report("/counted/"), "note")
    found = causes(report("/counted/", "/page/"), "note").get(key)
    assert found == ([line_of(counting, "create")] if is_named else None)


def test_what_a_hole_reads_counts_only_for_a_fragment_in_it(site, templates):
    site.outer(counting)
    site.cached(lambda request: render(request, "page.html"), "counted/")
    user = "{{ user.groups.count }}"
    User.objects.create(username="ann")
    for source, is_named in {
        user: False,
        f"{{% cache_flexible 60 60 size user %}}{user}{{% endcache_flexible %}}": True,
    }.items():
        templates(page=f"{{% nocache %}}{source}{{% endnocache %}}")
        site.settings.TEMPLATES = [*site.settings.TEMPLATES]  # forgets the compiled one
        notes = causes(explain("--user=ann", url="/counted/"), "note")
        assert (("tracking", "auth.Group") in notes) == is_named


def test_the_patterns_that_leave_pages_out_are_listed(site, settings):
    settings.STAMPEDE_PAGES = {"EXCLUDE_PATHS": ["^/other/", "^/page/"]}
    site.page()
    assert report("/page/")["exclude_paths"] == ["^/page/"]


def test_each_reason_to_bypass_is_listed(site, settings):
    settings.STAMPEDE_PAGES = {"BYPASS_HEADERS": ["X-Draft"], "BYPASS_COOKIES": ["draft"]}
    site.page()
    headers = "Authorization: Basic x", "X-Draft: 1", "Cookie: draft=1"
    page = explain(*(f"--header={each}" for each in headers), url=f"/page/?{'a' * 2048}")
    reasons = ["authorization", "bypass-header", "bypass-cookie", "url-length"]
    assert ([detail for detail, _ in causes(page)], page["detail"]) == (reasons, "authorization")
