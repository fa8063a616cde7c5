"""An explanation leaves nothing behind, and shows no secret."""

import logging

import pytest
from django.contrib.auth.models import Group, User
from django.contrib.sessions.models import Session
from django.core.management import CommandError, call_command
from django.http import HttpResponse, HttpResponseRedirect
from django.utils.cache import patch_vary_headers
from django.views.decorators.cache import cache_page

from django_stampede import cache_flexible
from tests.support.explaining import explain, page_view, printed
from tests.support.site import View, status


@pytest.mark.parametrize("engine", ["db", "cache", "cached_db", "signed_cookies"])
@pytest.mark.parametrize("through", ["decorator"])
def test_nothing_is_left_of_a_users_visit(site, templates, settings, cache, events, engine):
    def view(request):
        Group.objects.create(name=request.user.username)
        request.session.cycle_key()
        seen.append(request.user.username)
        return page_view(request)

    seen, settings.SESSION_ENGINE = [], f"django.contrib.sessions.backends.{engine}"
    User.objects.create(username="ann")
    site.cached(view)
    site.cached(page_view, "own/", per_user=True)
    site.route(cache_page(60)(page_view), "djangos/")
    templates(
        page="{% load cache %}{% cache 60 a %}{{ user }}{% endcache %}"
        "{% cache_flexible 60 60 b user %}{{ user }}{% endcache_flexible %}"
    )
    printed("/page/", "/own/", "/djangos/", "--user=ann")
    printed("/page/", "/own/", "/djangos/")
    assert seen == ["ann", ""]
    assert (cache.keys("*"), events) == ([], [])
    assert not (Session.objects.exists() or Group.objects.exists() or User.objects.get().last_login)


def test_a_session_that_was_given_is_not_ended(site, settings):
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.cache"
    site.page(lambda request: str(request.user))
    ann = site.visitor("ann")
    explain(f"--header=Cookie: sessionid={ann.client.session.session_key}")
    assert ann.get().text == "ann"


def varying(get_response):
    def middleware(request):
        response = get_response(request)
        if "X-Odd" in request.headers:
            patch_vary_headers(response, ["X-Odd"])
        return response

    return middleware


def test_it_teaches_the_process_nothing_and_uses_up_no_warning(site, caplog):
    site.outer(varying)
    site.page(lambda request: request.headers.get("Referer", ""))
    with caplog.at_level(logging.WARNING, "django_stampede"):
        explain("--header=X-Odd: 1")
        assert not caplog.records
        assert "X-Odd" not in printed("/page/")
        assert status(site.get()) == "fwd=uri-miss; stored"
    assert "Referer" in caplog.text


@pytest.mark.parametrize("through", ["decorator"])
def test_no_secret_is_shown(site, capsys):
    def leaky(request):
        keys.append(request.session.session_key)
        response = HttpResponse()
        response.set_cookie("token", "c00kie-value")
        return response

    def failing(request):
        raise KeyError(request.COOKIES)

    keys = []
    User.objects.create(username="ann")
    site.cached(leaky, tags=lambda request: f"of:{request.session.session_key}")
    site.cached(failing, "failing/")
    site.cached(lambda request: HttpResponseRedirect("/in/?key=s3cret"), "query/")
    site.cached(lambda request: HttpResponseRedirect("/in/a1b2c3d4e5f6g7/"), "path/")
    for flags in ([], ["--json"]):
        with pytest.raises(CommandError, match="1 failed"):
            urls = "/page/", "/failing/", "/query/", "/path/"
            call_command("explain_cache", *urls, "--user=ann", "--header=Cookie: a=s3cret", *flags)
    shown = capsys.readouterr().out
    assert "KeyError at tests/" in shown and "of:..." in shown and "'token'" in shown
    assert not [text for text in (*keys, "s3cret", "c00kie", "a1b2c3") if text in shown]


def test_other_requests_are_not_heard_and_are_cached_as_ever(site):
    site.page()
    explain()
    view = View("page")
    site.route(cache_page(60)(lambda request: view(request)), "djangos/")
    site.settings.STAMPEDE_PAGES = {"EXCLUDE_PATHS": ["djangos"]}
    site.get("/djangos/"), site.get("/djangos/")
    assert len(view.calls) == 1


def session_from_header(get_response):
    def middleware(request):
        request.session = type(request.session)(request.headers["X-Session-Token"])
        return get_response(request)

    return middleware


def test_nor_is_a_session_that_the_site_finds_by_a_header(site, settings):
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.cache"
    session = site.visitor("ann").client.session
    site.outer(session_from_header)
    site.page()
    explain(f"--header=X-Session-Token: {session.session_key}")
    assert session.exists(session.session_key)


def private_for_some(get_response):
    def middleware(request):
        response = get_response(request)
        if "X-Odd" in request.headers:
            response["Cache-Control"] = "private"
        return response

    return middleware


def test_a_refusal_by_an_outer_layer_leaves_the_stored_page(site):
    site.outer(private_for_some)
    site.page()
    site.get()
    assert explain("--header=X-Odd: 1")["detail"] == "private"
    assert status(site.get()).startswith("hit")


@pytest.mark.parametrize("through", ["decorator"])
def test_a_page_that_the_view_asks_for_itself_is_not_stored(site, rf):
    @cache_flexible(60, 600)
    def groups(request):
        return HttpResponse(Group.objects.count())

    def view(request):
        Group.objects.create(name="rolled back")
        return HttpResponse(groups(rf.get("/groups/")).content)

    site.cached(view)
    explain()
    assert groups(rf.get("/groups/")).text == "0"
